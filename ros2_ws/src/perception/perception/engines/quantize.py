"""int8 quantisation of a network, for ONNX export. Two measures preserve a ViT's accuracy.

Each input channel's range is split between activations and weights (SmoothQuant; Xiao et al.,
2023). The first down-projection layers stay in floating point: their inputs come from a GELU, with
outliers hundreds of times the other values, and their errors propagate to every later block.
"""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.onnx.ops import symbolic

from perception.engines.network import Tensors

# Other images exceed the calibrated range, and clipping error is larger than rounding error.
_HEADROOM = 1.3
_FLOAT_LAYER_COUNT = 3  # in DINOv2-small, these lose more accuracy than the other nine together
# With AVX2, OpenVINO's int8 MatMul is slower than fp32, and twice as slow as a 1×1 convolution.
USE_CONVOLUTIONS = torch.backends.cpu.get_cpu_capability() == "AVX2"


class _Int8Linear(nn.Module):
    def __init__(self, layer: nn.Linear, inputs: Tensor) -> None:
        super().__init__()
        ranges = inputs.abs().amax(0).clamp(min=1e-4), layer.weight.abs().amax(0).clamp(min=1e-6)
        smoothing_scale = (ranges[0] / ranges[1]).sqrt()
        weight, inputs = layer.weight * smoothing_scale, inputs / smoothing_scale
        self.bias, self.gain = layer.bias, nn.Buffer(1 / smoothing_scale)
        self.weight_step = nn.Buffer(weight.abs().amax(1).clamp(min=1e-9) / 127)
        self.weight = nn.Buffer((weight / self.weight_step[:, None]).round().to(torch.int8))
        self.step = nn.Buffer(_HEADROOM * (inputs.max() - inputs.min()) / 255)
        self.zero = nn.Buffer((-_HEADROOM * inputs.min() / self.step).round().to(torch.uint8))

    def forward(self, x: Tensor) -> Tensor:
        x = x * self.gain
        if not USE_CONVOLUTIONS:
            return F.linear(*self._fake_quantize(x, self.weight), self.bias)
        row = x.reshape(1, 1, -1, x.shape[-1]).permute(0, 3, 1, 2)  # an image one pixel high
        row = F.conv2d(*self._fake_quantize(row, self.weight[..., None, None]), self.bias)
        return row.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)

    def _fake_quantize(self, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        input_quantization, quantized_weight, float_dtype = (
            (self.step, self.zero),
            (weight, self.weight_step),
            torch.float32,
        )
        x = symbolic("QuantizeLinear", (x, *input_quantization), dtype=torch.uint8, shape=x.shape)
        return (
            symbolic(
                "DequantizeLinear", (x, *input_quantization), dtype=float_dtype, shape=x.shape
            ),
            symbolic(
                "DequantizeLinear",
                quantized_weight,
                {"axis": 0},
                dtype=float_dtype,
                shape=weight.shape,
            ),
        )


def to_int8(module: nn.Module, calibration_samples: list[Tensors]) -> nn.Module:
    module = copy.deepcopy(module)
    activations: dict[nn.Module, list[Tensor]] = {}
    layers = {name: x for name, x in module.named_modules() if isinstance(x, nn.Linear)}
    for name in [name for name, x in layers.items() if x.in_features > x.out_features][
        :_FLOAT_LAYER_COUNT
    ]:
        del layers[name]
    for layer in layers.values():
        layer.register_forward_pre_hook(
            lambda hooked, x: activations.setdefault(hooked, []).append(x[0])
        )
    with torch.no_grad():
        for inputs in calibration_samples:
            module(*inputs)
        for name, layer in layers.items():
            module.set_submodule(
                name, _Int8Linear(layer, torch.cat(activations[layer]).flatten(0, -2))
            )
    return module
