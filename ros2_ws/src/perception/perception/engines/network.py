"""The network description that a runtime takes, and the engine interface that it returns."""

import hashlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Protocol, TypeAlias

import torch
from torch import Tensor, nn

Tensors: TypeAlias = tuple[Tensor, ...]


@dataclass(frozen=True)
class Network:
    """An fp32 module with fixed input shapes, and the parity check that its engines must pass."""

    name: str
    module: nn.Module
    sample_inputs: list[Tensors]  # inputs from real images
    # Takes outputs and their fp32 reference. Returns an error description, or None if they match.
    check_parity: Callable[[Tensors, Tensors], str | None]
    # Large matrix products and no coordinates, so int8, bf16 and more threads all help.
    is_compute_bound: bool = False

    @cached_property
    def reference_outputs(self) -> list[Tensors]:
        with torch.no_grad():
            return [self.module(*inputs) for inputs in self.sample_inputs]

    @cached_property
    def digest(self) -> str:
        """Hash of the weights, the input shapes, and the source code that defines and builds it."""
        digest = hashlib.sha256(repr([(x.shape, x.dtype) for x in self.sample_inputs[0]]).encode())
        digest.update(repr(self.module).encode())
        for tensor in self.module.state_dict().values():
            digest.update(tensor.contiguous().numpy().data)
        source_files = {
            Path(inspect.getfile(type(submodule))) for submodule in self.module.modules()
        }
        source_files |= set(Path(__file__).parent.glob("*.py"))
        digest.update(b"".join(sorted(map(Path.read_bytes, source_files))))  # independent of paths
        return digest.hexdigest()


class Engine(Protocol):
    name: str  # the runtime and precision
    file: Path | None  # the built model file

    def __call__(self, *inputs: Tensor) -> Tensors:
        """The caller owns the outputs. On a GPU they are ready in stream order."""


class BuildError(Exception):
    """A runtime could not build or load a network at some precision."""
