"""The per-feature statistics with which LeRobot normalises a policy's inputs and outputs."""

from typing import Any

import numpy as np

from perception.geometry import Array

_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_MAX_SAMPLE_ROWS = 50_000


class RunningStatistics:
    """Exact extremes and moments, and quantiles of a uniform random sample of bounded size."""

    def __init__(self) -> None:
        self._count = self._frame_count = 0
        self._rng = np.random.default_rng(0)

    def add_frames(self, values: Array) -> None:
        """`values` is [frames], [frames, columns], or [frames, pixels, 3] in uint8."""
        self._is_image = values.ndim == 3
        rows = values.reshape(-1, 3) / 255 if self._is_image else values.reshape(len(values), -1)
        rows = rows.astype(float)
        if not self._count:
            self._origin = self._min = self._max = rows[0]  # offsets avoid cancellation
            self._sum = self._square_sum = 0 * rows[0]
            self._sample, self._priorities = rows[:0], np.empty(0)
        self._count += len(rows)
        self._frame_count += len(values)
        self._min = np.minimum(self._min, rows.min(0))
        self._max = np.maximum(self._max, rows.max(0))
        self._sum = self._sum + (rows - self._origin).sum(0)
        self._square_sum = self._square_sum + np.square(rows - self._origin).sum(0)
        self._sample = np.concatenate([self._sample, rows])
        self._priorities = np.concatenate([self._priorities, self._rng.random(len(rows))])
        if len(self._sample) > _MAX_SAMPLE_ROWS:
            kept = np.argpartition(self._priorities, _MAX_SAMPLE_ROWS)[:_MAX_SAMPLE_ROWS]
            self._sample, self._priorities = self._sample[kept], self._priorities[kept]

    def compute_summary(self) -> dict[str, Any]:
        """Lists with the shape [columns], or [3, 1, 1] for an image."""
        offset = self._sum / self._count
        std = np.sqrt((self._square_sum / self._count - offset**2).clip(min=0))
        arrays = {"min": self._min, "max": self._max, "mean": self._origin + offset, "std": std}
        quantiles = np.quantile(self._sample, list(_QUANTILES.values()), axis=0)
        arrays |= dict(zip(_QUANTILES, quantiles, strict=True))
        shape = (3, 1, 1) if self._is_image else (-1,)
        summary = {name: values.reshape(shape).tolist() for name, values in arrays.items()}
        return summary | {"count": [self._frame_count]}
