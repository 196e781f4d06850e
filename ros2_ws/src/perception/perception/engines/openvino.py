"""The CPU engine."""

import sys

import torch
from torch import Tensor

from perception.engines.cache import get_or_build_file
from perception.engines.export import export_onnx_file
from perception.engines.network import BuildError, Network, Tensors
from perception.utils.parallel import get_core_count

# OpenVINO sends telemetry on import, unless importing this module fails.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
import openvino as ov  # noqa: E402

_MAX_THREADS = 4  # more barely help with so few tokens, and the safety supervisor needs a core


def _has_bf16() -> bool:
    return "BF16" in ov.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def list_precisions(network: Network, device: torch.device) -> list[str]:
    reduced_precisions = ["int8", "bf16"] if _has_bf16() else ["int8"]
    return [*reduced_precisions, "fp32"] if network.is_compute_bound else ["fp32"]


class OpenVINOEngine:
    def __init__(self, network: Network, precision: str, device: torch.device) -> None:
        self.name = f"openvino {precision}"
        self.file = file = export_onnx_file(network, "int8" if precision == "int8" else "fp32")
        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_PRECISION_HINT": "bf16" if precision != "fp32" and _has_bf16() else "f32",
            "INFERENCE_NUM_THREADS": min(get_core_count(), _MAX_THREADS)
            if network.is_compute_bound
            else 1,
            "ENABLE_CPU_PINNING": False,
        }
        core = ov.Core()
        cpu_properties = [
            core.get_property("CPU", x) for x in ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES")
        ]

        def compile_blob() -> bytes:
            return bytes(core.compile_model(file, "CPU", settings).export_model().getvalue())

        try:
            blob = get_or_build_file(
                network,
                ".blob",
                repr([ov.__version__, cpu_properties, file.name, settings]),
                compile_blob,
            )
            model = core.import_model(blob.read_bytes(), "CPU", settings)
        except RuntimeError as error:
            raise BuildError(str(error)) from error
        self._request = request = model.create_infer_request()
        self._inputs = [torch.from_numpy(tensor.data) for tensor in request.input_tensors]
        self._outputs = [torch.from_numpy(tensor.data) for tensor in request.output_tensors]

    def __call__(self, *inputs: Tensor) -> Tensors:
        # Copying into the request's own buffers is faster than binding new ones.
        for buffer, value in zip(self._inputs, inputs, strict=True):
            buffer.copy_(value)
        self._request.infer(share_outputs=True)
        return tuple(output.clone() for output in self._outputs)
