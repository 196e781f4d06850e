"""Reduced-precision copies of a network."""

import copy

import torch
from torch import Tensor, nn

from perception.engines.network import Network
from perception.engines.quantize import to_int8


class Float32Module(nn.Sequential):
    """Layers that stay fp32 in every engine, because they process coordinates."""


def to_half(module: nn.Module) -> nn.Module:
    """Returns a copy with fp16 matrix products. Sums with fp32 values are promoted, so the
    residual stream and the norms, where ViTs overflow, stay fp32."""
    module = copy.deepcopy(module)
    float32_modules = {
        child
        for parent in module.modules()
        if isinstance(parent, Float32Module)
        for child in parent.modules()
    }
    for layer in module.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d) and layer not in float32_modules:
            layer.half().register_forward_pre_hook(_cast_input_to_half)
    return module


def _cast_input_to_half(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].to(torch.float16)


def convert_precision(network: Network, precision: str) -> nn.Module:
    if precision == "int8":
        # Calibrated on half of the samples, so that the parity check also has unseen ones.
        return to_int8(network.module, network.sample_inputs[::2])
    return to_half(network.module) if precision == "fp16" else network.module
