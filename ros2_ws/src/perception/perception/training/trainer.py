"""One optimisation loop for every network, with checkpoints."""

import io
import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from perception.errors import PerceptionError
from perception.utils.cache import read_with_checksum, write_with_checksum
from perception.utils.parallel import get_core_count

_log = logging.getLogger(__name__)

_CHECKPOINT_PERIOD = 10.0  # seconds
_WARMUP_FRACTION = 0.03  # of the steps


def select_training_device() -> torch.device:
    torch.set_num_threads(get_core_count())  # a runtime may have left PyTorch only one
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@contextmanager
def flush_denormals() -> Iterator[None]:
    """Heatmap tails are denormal floats, which a CPU processes many times more slowly."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


class Trainer:
    """On a CPU, a killed and resumed run ends with the same weights as an uninterrupted one."""

    def __init__(self, checkpoint_directory: Path, seed: int) -> None:
        self._checkpoint_directory, self.seed = checkpoint_directory, seed
        self._has_found_corruption = False

    def fit(
        self,
        name: str,
        module: nn.Module,
        compute_loss: Callable[[np.random.Generator], Tensor],
        steps: int,
        learning_rate: float = 3e-3,
        weight_decay: float = 0.01,
        accumulation_steps: int = 1,
        learning_rate_scales: Mapping[nn.Module, float] | None = None,
    ) -> None:
        """`compute_loss` samples its batch with the generator argument and PyTorch's global one.

        Args:
            accumulation_steps: The number of batches whose gradients are accumulated per step.
            learning_rate_scales: Factors on `learning_rate`, for submodules of `module`.
        """
        scales = {
            x: scale
            for submodule, scale in (learning_rate_scales or {}).items()
            for x in submodule.parameters()
        }
        parameter_groups = [
            {
                "params": [x for x in module.parameters() if scales.get(x, 1) == scale],
                "share": scale,
            }
            for scale in sorted({1, *scales.values()})
        ]
        optimizer = torch.optim.AdamW(
            parameter_groups, learning_rate, (0.9, 0.98), weight_decay=weight_decay, fused=True
        )
        path, completed_steps = self._checkpoint_directory / f"{name}.pt", 0
        if checkpoint := self._load_checkpoint(path):
            module.load_state_dict(checkpoint["module"])
            optimizer.load_state_dict(checkpoint["optimizer"])
            completed_steps = checkpoint["done"]
        last_save_time = time.monotonic()
        progress_bar = tqdm(
            range(completed_steps, steps),
            f"training the {name}",
            steps,
            initial=completed_steps,
            mininterval=1,
        )
        module.train()
        with progress_bar:  # ends the progress line before an error message
            for step in progress_bar:
                progress = (step + 1) / steps
                schedule = min(progress / _WARMUP_FRACTION, (1 + math.cos(math.pi * progress)) / 2)
                for group in optimizer.param_groups:
                    group["lr"] = learning_rate * schedule * group["share"]
                rng = np.random.default_rng([self.seed, step])
                torch.manual_seed(rng.integers(2**31))
                optimizer.zero_grad()
                for _ in range(accumulation_steps):
                    if not (loss := compute_loss(rng)).isfinite():
                        raise PerceptionError(f"Training the {name} diverged. Try another --seed.")
                    (loss / accumulation_steps).backward()
                nn.utils.clip_grad_norm_(module.parameters(), 1.0)
                optimizer.step()
                progress_bar.set_postfix_str(f"loss {loss.item():.3f}", refresh=False)
                if step + 1 == steps or time.monotonic() - last_save_time > _CHECKPOINT_PERIOD:
                    state = {"module": module.state_dict(), "optimizer": optimizer.state_dict()}
                    # Through memory, since `torch.save` reports a full disk as a RuntimeError.
                    torch.save(state | {"done": step + 1}, buffer := io.BytesIO())
                    write_with_checksum(path, buffer.getbuffer(), is_locked=True)
                    last_save_time = time.monotonic()
        module.eval()

    def _load_checkpoint(self, path: Path) -> Any:
        """Return None from the first corrupt checkpoint on, since later stages depend on it."""
        if self._has_found_corruption or not path.exists():
            return None
        if (content := read_with_checksum(path)) is None:
            _log.warning("The checkpoint %s is corrupt. Training repeats from that stage.", path)
            self._has_found_corruption = True
            return None
        return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
