"""CUDA graphs, which replay a fixed sequence of kernels in one launch."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor

from perception.engines.network import Tensors

_CALLS_BEFORE_CAPTURE = 3  # consecutive calls with the same input shapes and dtypes


class CudaGraphRunner:
    """Calls `enqueue` through a CUDA graph, or eagerly if the capture fails."""

    def __init__(
        self,
        enqueue: Callable[..., Tensors],
        sample_inputs: Tensors,
        stream: torch.cuda.Stream | None = None,
    ) -> None:
        self._enqueue = enqueue
        self._inputs = [tensor.contiguous().to("cuda", copy=True) for tensor in sample_inputs]
        # Neither graph capture nor TensorRT works on the default stream.
        self._stream = stream or torch.cuda.Stream()
        for _ in range(3):  # warm-up: lazy allocation and kernel selection must precede capture
            self._run_eagerly()
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        self._graph: torch.cuda.CUDAGraph | None = None
        try:
            # Another thread, such as the planner's, may use the GPU concurrently.
            with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                self._outputs = enqueue(*self._inputs)
            self._graph = graph
        except RuntimeError as error:
            logging.getLogger(__name__).warning("Running without a CUDA graph: %s", error)

    def __call__(self, *inputs: Tensor) -> Tensors:
        torch._foreach_copy_(self._inputs, inputs)  # one launch for all inputs
        if self._graph:
            self._graph.replay()
        else:
            self._outputs = self._run_eagerly()
        return tuple(output.clone() for output in self._outputs)

    def _run_eagerly(self) -> Tensors:
        main_stream = torch.cuda.current_stream()
        self._stream.wait_stream(main_stream)
        with torch.cuda.stream(self._stream):
            outputs = self._enqueue(*self._inputs)
        main_stream.wait_stream(self._stream)
        return outputs


class LazyCudaGraphRunner:
    """Captures a graph once input shapes repeat, as camera images do and training crops do not."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream = stream
        self._last_signature: list[object] = []  # shapes and dtypes of the last call's inputs
        self._repeat_count = 0
        self._captured: tuple[list[object], CudaGraphRunner] | None = None

    def __call__(self, function: Callable[..., Tensors], *inputs: Tensor) -> Tensors:
        signature: list[object] = [(x.shape, x.dtype) for x in inputs]
        self._last_signature, self._repeat_count = (
            signature,
            self._repeat_count + 1 if signature == self._last_signature else 1,
        )
        if self._captured and self._captured[0] == signature:
            return self._captured[1](*inputs)
        if self._repeat_count == _CALLS_BEFORE_CAPTURE:
            self._captured = signature, CudaGraphRunner(function, inputs, self._stream)
        return function(*inputs)
