"""Latency percentiles in bounded memory, and rate limiting by stamp."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from perception.types import SECOND


class RateLimiter:
    """Accepts one frame per period, by stamp, so the output rate is the same for all cameras."""

    def __init__(self, period: float) -> None:
        self._period_ns = round(period * SECOND)
        self._due_ns = -(2**60)

    def is_due(self, stamp_ns: int) -> bool:
        lateness_ns = stamp_ns - self._due_ns
        if (
            -2 * self._period_ns < lateness_ns < -self._period_ns // 10
        ):  # the tenth allows for jitter
            return False
        is_on_schedule = abs(lateness_ns) < self._period_ns * 3 // 4
        self._due_ns = (self._due_ns if is_on_schedule else stamp_ns) + self._period_ns
        return True


class LatencyStatistics:
    def __init__(self, max_samples: int = 2000) -> None:
        self._seconds: deque[float] = deque(maxlen=max_samples)
        self.count = 0

    def add_sample(self, seconds: float) -> None:
        self._seconds.append(seconds)
        self.count += 1

    @contextmanager
    def measure_latency(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.add_sample(time.perf_counter() - start)

    def compute_percentiles(self) -> dict[str, float]:
        """`p50_ms` and `p99_ms` of the latest samples. Empty if there are none."""
        if not self._seconds:
            return {}
        p50, p99 = np.percentile(self._seconds.copy(), (50, 99)) * 1000
        return {"p50_ms": round(float(p50), 2), "p99_ms": round(float(p99), 2)}
