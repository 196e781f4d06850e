"""Scores an agent by Meta-World's own success test."""

import json

import numpy as np

from benchmarks.meta_world.client import MAX_EPISODE_STEPS, get_client
from benchmarks.meta_world.conversions import ACTION_REPEAT, make_hold_action, make_observation
from benchmarks.meta_world.tasks import TIERS
from perception.utils.files import write_json

FIRST_EVALUATION_SEED = 170_000


def run_episode(agent, task, seed, max_steps=MAX_EPISODE_STEPS):
    """An episode succeeds if any step does, as in Meta-World's protocol."""
    client, action, is_success = get_client(), None, False
    client.reset(task, seed)
    agent.reset(task)
    while not is_success and (step := len(client.actions)) < max_steps:
        if step and agent.is_latched and step % ACTION_REPEAT == 0:
            action = make_hold_action(action)  # which needs no image
        elif step % ACTION_REPEAT == 0:
            observation = make_observation(client.states, client.camera, *client.render_images())
            action = agent.select_action(observation, client.states[-1])
        is_success = client.step(action)
    hold = agent.hold_reason and agent.hold_reason.name.lower()
    return {"seed": seed, "success": is_success, "steps": len(client.actions), "hold": hold}


def evaluate_task(create_agent, agent_key, task, seeds, output_directory):
    """Returns the result of each episode. Those stored for the same `agent_key` are reused."""
    path = output_directory / "episodes" / f"{task}.json"
    stored = json.loads(path.read_text()) if path.exists() else {}
    results = {x["seed"]: x for x in stored["results"]} if stored.get("agent") == agent_key else {}
    if pending_seeds := [seed for seed in seeds if seed not in results]:
        path.parent.mkdir(parents=True, exist_ok=True)
        agent = create_agent()
        for seed in pending_seeds:
            results[seed] = run_episode(agent, task, seed)
            write_json(path, {"agent": agent_key, "results": list(results.values())})
    return [results[seed] for seed in seeds]


def summarize_results(results_by_task):
    """The content of `summary.json`. `tiers` has the success rate of each tier with a result."""
    tasks = {
        task: {"episodes": len(results), "successes": sum(x["success"] for x in results)}
        for task, results in results_by_task.items()
    }
    rates = {task: x["successes"] / x["episodes"] for task, x in tasks.items()}
    tiers = {
        tier: float(np.mean(tier_rates))
        for tier, tier_tasks in TIERS.items()
        if (tier_rates := [rates[task] for task in tier_tasks if task in rates])
    }
    return {
        "episodes": sum(x["episodes"] for x in tasks.values()),
        "successes": sum(x["successes"] for x in tasks.values()),
        "tasks": tasks,
        "tiers": tiers,
        "tier_mean": float(np.mean(list(tiers.values()))),
    }
