"""The reference on a CPU, and the CUDA path where TensorRT is not installed."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor

from perception.engines.cuda_graph import CudaGraphRunner
from perception.engines.network import Network, Tensors
from perception.engines.precision import convert_precision


def list_precisions(network: Network, device: torch.device) -> list[str]:
    return ["fp16", "fp32"] if device.type == "cuda" else ["fp32"]


class PyTorchEngine:
    def __init__(self, network: Network, precision: str, device: torch.device) -> None:
        self.name = f"pytorch {precision}"
        self.file = None
        self._run: Callable[..., Tensors] = network.module
        if device.type == "cuda":
            module = copy.deepcopy(convert_precision(network, precision)).to(device)
            self._run = CudaGraphRunner(module.requires_grad_(False), network.sample_inputs[0])

    def __call__(self, *inputs: Tensor) -> Tensors:
        with torch.no_grad():
            return self._run(*inputs)
