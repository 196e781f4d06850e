"""ONNX export of PyTorch networks. The tensor types determine the precision."""

import logging
import warnings
from pathlib import Path

import torch

from perception.engines.cache import get_or_build_file
from perception.engines.network import Network
from perception.engines.precision import convert_precision
from perception.engines.quantize import USE_CONVOLUTIONS

_OPSET = 20  # has LayerNormalization and Gelu as single operators


def export_onnx_file(network: Network, precision: str) -> Path:
    exporter_key = repr([torch.__version__, USE_CONVOLUTIONS])
    return get_or_build_file(
        network, f".{precision}.onnx", exporter_key, lambda: _serialize_onnx(network, precision)
    )


def _serialize_onnx(network: Network, precision: str) -> bytes:
    from onnxscript import optimizer  # slow to import, and needed only here

    logging.getLogger(__name__).info(
        "Building the %s network at %s. The result is cached.", network.name, precision
    )
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it warns about torchvision operators
    with warnings.catch_warnings(action="ignore"):  # about PyTorch's own internals
        program = torch.onnx.export(
            convert_precision(network, precision).eval(),
            network.sample_inputs[0],
            input_names=[f"input{index}" for index in range(len(network.sample_inputs[0]))],
            output_names=[f"output{index}" for index in range(len(network.reference_outputs[0]))],
            opset_version=_OPSET,
            dynamo=True,
            optimize=False,
            verbose=False,
        )
    assert program is not None
    # Skip pattern rewrites: they double the export time, and the engines apply their own.
    optimizer.fold_constants(program.model, onnx_shape_inference=True)
    optimizer.optimize(program.model, num_iterations=0)
    return bytes(program.model_proto.SerializeToString())
