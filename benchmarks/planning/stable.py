"""The CEM and iCEM solvers of `stable-worldmodel`, on our model's own cost."""

import importlib
import io
import sys
from contextlib import redirect_stdout
from importlib.metadata import distribution
from types import ModuleType, SimpleNamespace

import numpy as np
import torch
from gymnasium.spaces import Box


def _import_solver_class(name):
    """Bypasses the package initialisers, which import torchvision and a database needlessly."""
    root = distribution("stable-worldmodel").locate_file("stable_worldmodel")
    for package, directory in (
        ("stable_worldmodel", root),
        ("stable_worldmodel.solver", root / "solver"),
    ):
        sys.modules.setdefault(package, ModuleType(package)).__path__ = [str(directory)]
    module = importlib.import_module(f"stable_worldmodel.solver.{name.lower()}")
    return getattr(module, f"{name.upper()}Solver")


def run_solver(
    name, cost_function, start, bounds, horizon, sample_count, noise_scale, iteration_count
):
    """Optimises offsets from `start`, scaled per field. `cost_function` may raise to stop it."""
    action_scale = torch.tensor([1, 1, 0.5, 2, 2]) * noise_scale

    def get_cost(_, candidates):
        return cost_function((start + candidates[0] * action_scale).clamp(*bounds))[None]

    model = SimpleNamespace(get_cost=get_cost, parameters=lambda: iter(()))
    solver = _import_solver_class(name)(
        model, num_samples=sample_count, n_steps=iteration_count, topk=sample_count // 8
    )
    low, high = ((bounds - start) / action_scale).numpy()[:, None]
    config = SimpleNamespace(horizon=horizon, action_block=1)
    solver.configure(action_space=Box(low, high, dtype=np.float32), n_envs=1, config=config)
    with redirect_stdout(io.StringIO()):
        solver.solve({"start": start[None]})
