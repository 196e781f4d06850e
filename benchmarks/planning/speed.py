"""Planning latency, on the first frames of held-out scenes."""

import time
from contextlib import suppress
from functools import partial

import numpy as np
import psutil
import torch

from benchmarks.planning import stable
from benchmarks.planning.dense import DensePredictor
from benchmarks.tables import print_table
from perception.config.rig import load_rig
from perception.engines.runtime import choose_runtime
from perception.policies.mpc.cem import BATCH_SIZE, CemBudget, CemSolver
from perception.policies.mpc.cost import CostWeights
from perception.policies.mpc.initial_samples import build_initial_samples
from perception.policies.mpc.model import WorldModel
from perception.policies.mpc.networks import build_cost_network
from perception.policies.mpc.planner import Planner
from perception.policies.pipeline import InferencePipeline
from perception.sensors.synchronizer import ObservationSynchronizer
from perception.sim.episode import EpisodeConfig, SimEpisode
from perception.types import DEFAULT_STEP_SECONDS
from perception.utils.parallel import get_core_count

_NO_WAYPOINTS, _TIMEOUT = torch.empty(0, 5), 0.5  # seconds


class _StopSearchError(Exception):
    pass


def _collect_problems(pipeline, task, problem_count):
    optimizer, problems = pipeline.policy.optimizer, []
    build_problem = optimizer.build_problem
    optimizer.build_problem = lambda *args: problems.append(build_problem(*args)) or problems[-1]
    for seed in range(400_000, 400_000 + problem_count):
        episode = SimEpisode(EpisodeConfig(task, "unseen"), seed)
        pipeline.policy.set_goal_images([[episode.task.render_goal_image()]])
        pipeline.reset()
        synchronizer = ObservationSynchronizer(episode.rig)
        episode.run(
            synchronizer.add_message,
            lambda: pipeline(synchronizer.poll_observation()) and None,  # noqa: B023
            DEFAULT_STEP_SECONDS,
        )
    optimizer.build_problem = build_problem
    return problems


def _time_plan(cost_function, problem, bounds, budget=CemBudget(), horizon=8):  # noqa: B008
    """Plans without a warm start. Returns the cost, and the duration in seconds."""
    cem, start_time = CemSolver(horizon, bounds), time.perf_counter()
    initial_samples = build_initial_samples(problem, _NO_WAYPOINTS, horizon, cem.generator)
    _, best_cost = cem.optimize(cost_function, problem.start, initial_samples, budget)
    return float(best_cost), time.perf_counter() - start_time


def _measure_time_to_target(target_cost, cost_function, run_solver):
    """Returns the seconds until the solver first evaluates a cost of at most `target_cost`."""
    start_time, time_to_target = time.perf_counter(), [np.inf]

    def compute_monitored_cost(actions):
        costs, elapsed = cost_function(actions), time.perf_counter() - start_time
        if costs.min() <= target_cost:
            time_to_target[0] = elapsed
        if costs.min() <= target_cost or elapsed > _TIMEOUT:
            raise _StopSearchError
        return costs

    with suppress(_StopSearchError):
        run_solver(compute_monitored_cost)
    return time_to_target[0]


def _compare_with_solvers(model, pipeline, bounds):
    """All solvers use the same engine. Baselines get the best of 3 noise scales."""
    engine, rows = pipeline.policy.optimizer.engine, []
    for task in ("goal-reach", "goal-push"):
        seconds = {"perception": [], "CEM": [], "iCEM": []}
        for problem in _collect_problems(pipeline, task, 5):
            cost_function = partial(_compute_cost, engine, problem)
            target_cost = 1.25 * _time_plan(cost_function, problem, bounds)[0]
            our_method = partial(_time_plan, problem=problem, bounds=bounds)
            seconds["perception"].append(
                _measure_time_to_target(target_cost, cost_function, our_method)
            )
            for name in ("CEM", "iCEM"):
                common_options = {
                    "start": problem.start,
                    "bounds": bounds,
                    "horizon": model.config.horizon,
                }
                solve = partial(
                    stable.run_solver,
                    name,
                    **common_options,
                    sample_count=BATCH_SIZE,
                    iteration_count=10_000,
                )
                runs = (
                    partial(solve, noise_scale=noise_scale) for noise_scale in (0.05, 0.15, 0.3)
                )
                seconds[name].append(
                    min(
                        _measure_time_to_target(target_cost, cost_function, run_solver)
                        for run_solver in runs
                    )
                )
        for name, durations in seconds.items():
            rows.append(
                [task, name, 1000 * float(np.median(durations)), int(np.isfinite(durations).sum())]
            )
    title = f"To within a quarter of our plan's cost, in {_TIMEOUT} s at most"
    print_table(title, ["", "Search", "Median, ms", "Successes of 5"], rows)


def _compute_cost(engine, problem, actions):
    return engine(actions, *problem)[0]


def _compare_with_dense_predictor(model, engine, problem, bounds):
    """Both get one iteration, since four would take the dense predictor minutes."""
    budget, our_method = CemBudget(iteration_count=1), partial(_compute_cost, engine, problem)
    features = torch.randn(2, 1, model.config.encoder.patches, model.config.channels)
    dense = DensePredictor(model.config.channels).eval()
    seconds = {
        "perception": np.median(
            [_time_plan(our_method, problem, bounds, budget)[1] for _ in range(20)]
        )
    }
    torch.set_num_threads(get_core_count())
    seconds["dense, autoregressive"] = _time_plan(
        lambda x: dense(x, *features), problem, bounds, budget
    )[1]
    torch.set_num_threads(1)
    rows = [[name, 1000 * x, f"{x / seconds['perception']:.0f}×"] for name, x in seconds.items()]
    print_table(
        f"One iteration of {BATCH_SIZE} action sequences of 8 steps",
        ["", "ms", "Against ours"],
        rows,
    )


def _measure_scaling(model, runtime, problem, bounds):
    rows, process = [], psutil.Process()
    for horizon in (1, 8, 20):
        cape = model.network.cape  # a longer horizon repeats the last step's embedding
        step_embedding = cape.steps.data
        cape.steps.data = cape.steps[torch.arange(max(horizon, 8)).clamp(max=7)]
        cost_function = partial(
            _compute_cost, runtime.load(build_cost_network(model, CostWeights(), horizon)), problem
        )
        cape.steps.data, initial_rss = step_embedding, process.memory_info().rss
        budgets = (CemBudget(sample_count, iteration_count=1) for sample_count in (64, 512, 4096))
        times = [
            min(_time_plan(cost_function, problem, bounds, x, horizon)[1] for _ in range(3))
            for x in budgets
        ]
        rows.append(
            [horizon, *(1000 * x for x in times), (process.memory_info().rss - initial_rss) >> 20]
        )
    print_table(
        "One iteration, ms", ["Horizon", "64 samples", "512", "4,096", "Memory added, MB"], rows
    )


def benchmark_planner_speed():
    model, runtime = WorldModel.load(), choose_runtime("openvino")
    pipeline = InferencePipeline(Planner(model, 1, runtime, load_rig().workspace))
    bounds, (problem,) = (
        torch.from_numpy(pipeline.policy.optimizer.bounds),
        _collect_problems(pipeline, "goal-push", 1),
    )
    _compare_with_dense_predictor(model, pipeline.policy.optimizer.engine, problem, bounds)
    _compare_with_solvers(model, pipeline, bounds)
    _measure_scaling(model, runtime, problem, bounds)
