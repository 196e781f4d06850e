"""Selects a runtime, and the fastest precision that passes the parity check."""

import importlib
import logging
from dataclasses import dataclass
from importlib.util import find_spec
from typing import cast

import torch

from perception.engines.network import BuildError, Engine, Network
from perception.errors import PerceptionError

_log = logging.getLogger(__name__)

_ENGINE_CLASS_NAMES = {
    "tensorrt": "TensorRTEngine",
    "openvino": "OpenVINOEngine",
    "pytorch": "PyTorchEngine",
}


@dataclass(frozen=True)
class Runtime:
    name: str  # tensorrt, openvino or pytorch
    device: torch.device

    def load(self, network: Network) -> Engine:
        """Returns an engine that has passed its parity check, which also warms it up."""
        backend = importlib.import_module(f"perception.engines.{self.name}")
        engine_class = getattr(backend, _ENGINE_CLASS_NAMES[self.name])
        if self.name == "pytorch" and self.device.type == "cpu":  # the reference itself
            return cast(Engine, engine_class(network, "fp32", self.device))
        for precision in backend.list_precisions(network, self.device):
            try:
                engine: Engine = engine_class(network, precision, self.device)
                parity_error = check_engine_parity(engine, network, self.device)
            except BuildError as error:
                parity_error = str(error)
            if parity_error is None:
                return engine
            _log.warning(
                "The %s network failed on %s at %s: %s. Falling back to the next engine.",
                *(network.name, self.name, precision, parity_error),
            )
        if self.name == "pytorch":
            raise PerceptionError(
                f"No engine passes the parity check of the {network.name} network on {self.device}."
            )
        return Runtime("pytorch", self.device).load(network)


def choose_runtime(name: str = "auto") -> Runtime:
    if name not in ("auto", "tensorrt", "openvino", "pytorch"):
        raise PerceptionError(f"Unknown engine {name!r}. Use auto, tensorrt, openvino or pytorch.")
    has_gpu = torch.cuda.is_available()
    has_tensorrt = find_spec("tensorrt") or find_spec("tensorrt_rtx")
    if name == "auto":
        name = ("tensorrt" if has_tensorrt else "pytorch") if has_gpu else "openvino"
    if name == "tensorrt" and not has_gpu:
        raise PerceptionError(
            "TensorRT runs only on an NVIDIA GPU, and PyTorch finds none. Use --engine openvino."
        )
    if name == "tensorrt" and not has_tensorrt:
        raise ModuleNotFoundError(name="tensorrt")
    if name != "pytorch":
        # The remaining PyTorch operations are too small to parallelise, and its idle threads
        # would busy-wait on the engine's cores.
        torch.set_num_threads(1)
    on_gpu = has_gpu and name != "openvino"
    return Runtime(name, torch.device("cuda" if on_gpu else "cpu"))


def check_engine_parity(engine: Engine, network: Network, device: torch.device) -> str | None:
    """Returns a description of the first mismatch with the fp32 reference, or None."""
    for inputs, reference in zip(network.sample_inputs, network.reference_outputs, strict=True):
        outputs = tuple(x.cpu() for x in engine(*(tensor.to(device) for tensor in inputs)))
        if not all(output.isfinite().all() for output in outputs):
            return "its outputs are not finite"
        if parity_error := network.check_parity(outputs, reference):
            return parity_error
    return None
