"""The benchmark's commands. Each resumes from the caches and from its output directory."""

import json
import tempfile
from functools import lru_cache, partial
from pathlib import Path

from benchmarks.meta_world.agents import ModelAgent
from benchmarks.meta_world.demonstrations import list_demonstrations
from benchmarks.meta_world.evaluation import evaluate_task, summarize_results
from benchmarks.meta_world.flat import FLAT_STEPS, FlatPolicy
from benchmarks.meta_world.waypoint_policy import train_waypoint_policy
from benchmarks.tables import print_table
from perception.policies.checkpoint import WEIGHTS_FILE
from perception.policies.config import CONFIG_FILE
from perception.policies.dense.training.train import load_dense_data, train_policy
from perception.policies.factory import load_config
from perception.training.config import TrainConfig
from perception.training.trainer import Trainer
from perception.utils.cache import compute_checksum
from perception.utils.files import compute_cache_key, write_json
from perception.utils.parallel import parallel_map

DEFAULT_STEPS = {"dense": TrainConfig().steps, "waypoint": 600, "flat": FLAT_STEPS}

_TRAINERS = {"dense": train_policy, "waypoint": train_waypoint_policy}


def collect_features(tasks):
    """Fills the caches that `train_model` reads for the same `tasks`."""
    load_dense_data(_list_episodes(tasks), TrainConfig())


def train_model(tasks, steps, output_directory, architecture="dense"):
    """Trains one model on all `tasks`, unless `output_directory` holds that training's result."""
    request = {"architecture": architecture, "steps": steps, "tasks": list(tasks)}
    path = output_directory / "meta_world.json"
    if not (path.exists() and json.loads(path.read_text()) == request):
        path.unlink(missing_ok=True)
        _TRAINERS[architecture](_list_episodes(tasks), TrainConfig(steps=steps), output_directory)
        write_json(path, request)


def evaluate_model(tasks, model_directory, seeds, output_directory):
    load_config(model_directory, "policy")  # fails before any worker starts
    _score_tasks(
        partial(_evaluate_stored_model, model_directory, seeds, output_directory),
        tasks,
        output_directory,
    )


def benchmark_tasks(tasks, architecture, steps, seeds, output_directory):
    """Trains a model for each task, and scores it on that task."""
    _score_tasks(
        partial(_train_and_evaluate, architecture, steps, seeds, output_directory),
        tasks,
        output_directory,
    )


def _list_episodes(tasks):
    by_task = parallel_map(list_demonstrations, tasks, "running the experts")
    return [episode for episodes in by_task for episode in episodes]


def _score_tasks(evaluate, tasks, output_directory):
    results = parallel_map(evaluate, tasks, "tasks", min_jobs_per_worker=1)
    summary = summarize_results(dict(zip(tasks, results, strict=True)))
    write_json(output_directory / "summary.json", summary)
    rows = [[task, x["successes"], x["episodes"]] for task, x in summary["tasks"].items()]
    rows.append(["All", summary["successes"], summary["episodes"]])
    print_table("Meta-World", ["Task", "Successes", "Episodes"], rows)
    rates = summary["tiers"] | {"Mean": summary["tier_mean"]}
    print_table("By tier", list(rates), [[f"{x:.1%}" for x in rates.values()]])


def _train_and_evaluate(architecture, steps, seeds, output_directory, task):
    if architecture == "flat":
        create_agent = partial(_train_flat_policy, task, steps)
        return evaluate_task(create_agent, f"flat, {steps} steps", task, seeds, output_directory)
    model_directory = output_directory / "models" / task
    train_model([task], steps, model_directory, architecture)
    return _evaluate_stored_model(model_directory, seeds, output_directory, task)


def _train_flat_policy(task, steps):
    with tempfile.TemporaryDirectory() as directory:
        return FlatPolicy(list_demonstrations(task), Trainer(Path(directory), seed=0), steps)


def _evaluate_stored_model(model_directory, seeds, output_directory, task):
    checksums = [compute_checksum(model_directory / x) for x in (CONFIG_FILE, WEIGHTS_FILE)]
    key = compute_cache_key([], checksums)
    create_agent = partial(_load_agent, model_directory, key)
    return evaluate_task(create_agent, key, task, seeds, output_directory)


@lru_cache(maxsize=1)  # a worker loads the engines once for all tasks of one model
def _load_agent(model_directory, _content_key):
    return ModelAgent(model_directory)
