"""A CUDA stream with reused pinned buffers. On a CPU, its methods copy nothing."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from torch import Tensor

from perception.engines.cuda_graph import LazyCudaGraphRunner
from perception.engines.network import Tensors
from perception.geometry import Array

# Images are read-only views of their messages, and no stage writes to its input. PyTorch warns
# about read-only arrays once per process, so trigger and suppress that warning here.
with warnings.catch_warnings(action="ignore"):
    torch.from_numpy(np.frombuffer(b"\0", np.uint8))


class CudaStream:
    """Operations inside `activate` run concurrently with the main stream, until `join_main`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._pinned_buffers: dict[str, tuple[Tensor, torch.cuda.Event]] = {}
        self._graph_runner = LazyCudaGraphRunner(self._stream) if self._stream else None

    def activate(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(self._stream) if self._stream else nullcontext()

    def upload_array(self, name: str, array: Array) -> Tensor:
        """Call inside `activate`. Each `name` has its own pinned buffer."""
        source = torch.from_numpy(array)
        if self._stream is None:
            return source.to(self._device)
        pinned, copy_event = self._pinned_buffers.get(name) or (None, torch.cuda.Event())
        if not copy_event.query():  # only if the previous frame was not synchronised
            copy_event.synchronize()
        if pinned is None or (pinned.shape, pinned.dtype) != (source.shape, source.dtype):
            pinned = torch.empty(source.shape, dtype=source.dtype, pin_memory=True)
            self._pinned_buffers[name] = (pinned, copy_event)
        np.copyto(pinned.numpy(), array)
        uploaded = pinned.to(self._device, non_blocking=True)
        copy_event.record(self._stream)
        return uploaded

    def run(self, function: Callable[..., Tensors], *inputs: Tensor) -> Tensors:
        """Call inside `activate`, always with the same `function`. It is captured as a CUDA graph,
        since launching small kernels takes far longer than running them."""
        return self._graph_runner(function, *inputs) if self._graph_runner else function(*inputs)

    def join_main(self, *results: Tensor) -> tuple[Tensor, ...]:
        """Call after `activate`. The main stream waits for `results`; the host does not."""
        if self._stream:
            main_stream = torch.cuda.current_stream(self._device)
            main_stream.wait_stream(self._stream)
            for result in results:
                # Otherwise the allocator could reuse its memory for the next frame too early.
                result.record_stream(main_stream)
        return results
