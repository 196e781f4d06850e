"""Host frame to action on a GPU, compared with the same networks in eager PyTorch."""

import copy
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import product

import numpy as np
import torch

from benchmarks.gpu_kit import load_model, load_world_model
from benchmarks.tables import LATENCY_HEADER, compute_ratio_rows, measure_interleaved, print_table
from perception.config.rig import load_rig
from perception.engines.runtime import Runtime
from perception.evaluation.device_check import generate_sample_observations
from perception.policies.dense.config import DenseConfig
from perception.policies.dense.model import DenseModel
from perception.policies.dense.network import DenseNetwork
from perception.policies.language.config import build_language_config
from perception.policies.mpc.cem import CemBudget
from perception.policies.mpc.cost import CostWeights, PlanningProblem
from perception.policies.mpc.networks import build_cost_network
from perception.policies.mpc.trajectory_optimizer import TrajectoryOptimizer
from perception.policies.pipeline import create_pipeline
from perception.robots.franka import FRANKA_HAND


@dataclass(frozen=True)
class EagerRuntime(Runtime):
    """fp32 calls with no CUDA graph. It still benefits from our uploads and preprocessing."""

    def load(self, network):
        return torch.no_grad()(copy.deepcopy(network.module).to(self.device))


def main():
    if not torch.cuda.is_available():
        sys.exit("No CUDA GPU is available.")
    model, gpu = load_model(), torch.device("cuda")
    instruction = model.config.language.example
    runtimes = {
        "PyTorch, CUDA graphs": Runtime("pytorch", gpu),
        "eager PyTorch": EagerRuntime("", gpu),
    }
    if find_spec("tensorrt") or find_spec("tensorrt_rtx"):
        runtimes = {"TensorRT": Runtime("tensorrt", gpu), **runtimes}
    models = {"waypoint policy": model, "untrained dense policy": create_dense_model(model.config)}
    for (model_name, policy_model), cameras in product(models.items(), (1, 2, 3)):
        pipelines = {
            name: create_pipeline(policy_model, cameras, runtime, instruction)
            for name, runtime in runtimes.items()
        }
        results = measure_interleaved(pipelines, list(generate_sample_observations(cameras, 200)))
        # An engine that fails its parity check falls back to another precision or runtime.
        engine_name = next(iter(pipelines.values())).policy.engine.name
        print_table(
            f"{torch.cuda.get_device_name()}, {model_name} on {engine_name}, {cameras} × 640×480",
            LATENCY_HEADER,
            compute_ratio_rows(results),
        )
    planners = {
        name: make_plan_function(load_world_model(), runtime) for name, runtime in runtimes.items()
    }
    print_table(
        "One plan", LATENCY_HEADER, compute_ratio_rows(measure_interleaved(planners, [None] * 100))
    )


def create_dense_model(base_config):
    """Returns a default-size model with random weights, and the tokens of `base_config`.

    The network has fixed shapes and no data-dependent branches, so weights do not affect its time.
    """
    config = DenseConfig(
        encoder=base_config.encoder,
        channels=base_config.channels,
        memory=base_config.memory,
        language=build_language_config([base_config.language.example]),
        max_width=FRANKA_HAND.max_width,
    )
    torch.manual_seed(0)
    return DenseModel(config, DenseNetwork(config).requires_grad_(False).eval())


def make_plan_function(model, runtime):
    """Returns a function that solves a problem on the device and copies the plan to the host."""
    search = TrajectoryOptimizer(model, runtime, load_rig().workspace, CostWeights())
    _, *parts = build_cost_network(model, CostWeights()).sample_inputs[0]
    problem = PlanningProblem(*(part.to(runtime.device) for part in parts))
    return lambda _: search(problem, np.empty((0, 5)), CemBudget())


if __name__ == "__main__":
    main()
