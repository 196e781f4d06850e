"""A buffer of a value's recent samples, indexed by stamp."""

from bisect import bisect_left, bisect_right
from typing import Generic, TypeVar

from perception.types import SECOND

T = TypeVar("T")

_RETENTION_NS = 3 * SECOND
_MAX_EXTRAPOLATION_NS = SECOND // 20  # before the first sample or after the last


class DataUnavailableError(Exception):
    """Data that a frame needs has not arrived. The message names it."""

    def __init__(self, reason: str, is_permanent: bool = False) -> None:
        super().__init__(reason)
        self.is_permanent = is_permanent  # later samples exist, so waiting will not help


class TimeBuffer(Generic[T]):
    def __init__(self, name: str, max_gap_ns: int) -> None:
        self._name = name
        self._max_gap_ns = max_gap_ns
        self._stamps: list[int] = []
        self._values: list[T] = []

    def __bool__(self) -> bool:
        return bool(self._stamps)

    def add_sample(self, stamp_ns: int, value: T) -> None:
        index = bisect_right(self._stamps, stamp_ns)
        self._stamps.insert(index, stamp_ns)
        self._values.insert(index, value)
        expired_count = bisect_left(self._stamps, stamp_ns - _RETENTION_NS)
        del self._stamps[:expired_count], self._values[:expired_count]

    def clear(self) -> None:
        self._stamps.clear()
        self._values.clear()

    def get_latest(self, stamp_ns: int) -> tuple[int, T]:
        """The last entry up to a stamp, or failing that the first."""
        index = max(bisect_right(self._stamps, stamp_ns) - 1, 0)
        return self._stamps[index], self._values[index]

    def find_neighbors(self, stamp_ns: int, is_final: bool = False) -> tuple[T, T, float]:
        """The samples before and after `stamp_ns`, and the interpolation fraction.

        Args:
            is_final: No more samples will arrive, so the last may be extrapolated briefly.
        """
        stamps = self._stamps
        if not stamps:
            raise DataUnavailableError(f"no {self._name} has arrived")
        after = bisect_left(stamps, stamp_ns)
        if after == len(stamps):
            if is_final and stamp_ns - stamps[-1] <= _MAX_EXTRAPOLATION_NS:
                return self._values[-1], self._values[-1], 0.0
            age = (stamp_ns - stamps[-1]) / SECOND
            raise DataUnavailableError(f"the last {self._name} is {age:.2f} s older than the image")
        if stamps[after] == stamp_ns or (
            after == 0 and stamps[0] - stamp_ns <= _MAX_EXTRAPOLATION_NS
        ):
            return self._values[after], self._values[after], 0.0
        if after == 0 or stamps[after] - stamps[after - 1] > self._max_gap_ns:
            raise DataUnavailableError(
                f"there is no {self._name} near the image's stamp", is_permanent=True
            )
        fraction = (stamp_ns - stamps[after - 1]) / (stamps[after] - stamps[after - 1])
        return self._values[after - 1], self._values[after], fraction
