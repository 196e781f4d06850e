"""The NVIDIA engine, for TensorRT 10 and 11 and for TensorRT-RTX."""

import importlib
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from perception.engines.cache import get_or_build_file
from perception.engines.cuda_graph import CudaGraphRunner
from perception.engines.export import export_onnx_file
from perception.engines.network import BuildError, Network, Tensors
from perception.utils.cache import read_with_checksum, write_with_checksum
from perception.utils.files import get_cache_directory

_WORKSPACE_BYTES = 1 << 30


def list_precisions(network: Network, device: torch.device) -> list[str]:
    return ["fp16", "fp32"]


@cache
def _load_bindings() -> tuple[Any, Any]:
    """Returns the module and its single logger, which must outlive every object that uses it."""
    only_rtx = find_spec("tensorrt_rtx") and not find_spec("tensorrt")
    trt = importlib.import_module("tensorrt_rtx" if only_rtx else "tensorrt")
    return trt, trt.Logger(trt.Logger.ERROR)


def _get_platform_key() -> str:
    trt, _ = _load_bindings()
    gpu_name = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    return f"{trt.__name__} {trt.__version__} {gpu_name} {platform.machine()}"


@contextmanager
def _translate_errors() -> Iterator[None]:
    """The bindings raise TypeError for an old driver, and the others for a broken installation."""
    try:
        yield
    except (TypeError, AttributeError, ImportError, RuntimeError) as error:
        raise BuildError(f"TensorRT fails on this machine ({error})") from error


def build_engine_file(network: Network, precision: str) -> Path:
    with _translate_errors():
        suffix = f".{precision}.engine"
        return get_or_build_file(
            network,
            suffix,
            _get_platform_key(),
            lambda: _build_plan(export_onnx_file(network, precision)),
        )


def _build_plan(onnx_path: Path) -> bytes:
    trt, logger = _load_bindings()
    builder = trt.Builder(logger)
    # Precision comes from the ONNX types: TensorRT 11 supports only strongly typed networks.
    graph = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(graph, logger)
    if not parser.parse_from_file(str(onnx_path)):
        raise BuildError("; ".join(str(parser.get_error(i)) for i in range(parser.num_errors)))
    config = builder.create_builder_config()
    config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, _WORKSPACE_BYTES)
    config.clear_flag(trt.BuilderFlag.TF32)  # its 10-bit mantissa rounds coordinates by 0.5 mm

    timing_cache_path = (
        get_cache_directory("engines") / f"{_get_platform_key().replace('/', ' ')}.timing"
    )
    timing_cache = config.create_timing_cache(read_with_checksum(timing_cache_path) or b"")
    if timing_cache is None or not config.set_timing_cache(timing_cache, ignore_mismatch=False):
        timing_cache = config.create_timing_cache(b"")
        config.set_timing_cache(timing_cache, ignore_mismatch=False)
    plan = builder.build_serialized_network(graph, config)
    if plan is None:
        raise BuildError("TensorRT could not build the engine")
    write_with_checksum(timing_cache_path, bytes(timing_cache.serialize()))
    return bytes(plan)


class TensorRTEngine:
    def __init__(self, network: Network, precision: str, device: torch.device) -> None:
        self.name = f"tensorrt {precision}"
        self.file = build_engine_file(network, precision)
        trt, logger = _load_bindings()
        with _translate_errors():
            self._runtime = runtime = trt.Runtime(logger)
            self._engine = engine = runtime.deserialize_cuda_engine(self.file.read_bytes())
            self._context = engine.create_execution_context() if engine else None
        if self._context is None:
            raise BuildError("TensorRT could not deserialise the engine")
        self._outputs = tuple(
            torch.empty(reference.shape, dtype=reference.dtype, device=device)
            for reference in network.reference_outputs[0]
        )
        self._run = CudaGraphRunner(self._enqueue_inference, network.sample_inputs[0])

    def __call__(self, *inputs: Tensor) -> Tensors:
        return self._run(*inputs)

    def _enqueue_inference(self, *inputs: Tensor) -> Tensors:
        context: Any = self._context
        for prefix, tensors in (("input", inputs), ("output", self._outputs)):
            for index, tensor in enumerate(tensors):
                if not context.set_tensor_address(f"{prefix}{index}", tensor.data_ptr()):
                    raise BuildError(f"the engine has no {prefix}{index}")
        if not context.execute_async_v3(torch.cuda.current_stream().cuda_stream):
            raise BuildError("TensorRT could not execute the engine")
        return self._outputs
