"""Checks that all sensors stamp with the same clock."""

from collections import defaultdict, deque
from statistics import median_low

from perception.types import SECOND
from perception.utils.findings import Finding

AGE_RANGE = (-0.05, 0.25)  # seconds from stamp to arrival that the safety supervisor accepts
CLOCK_HINT = "Make its driver use system time, and synchronise the machines with chrony or PTP."

_SAMPLE_PERIOD_NS, _WINDOW_NS = SECOND // 20, 2 * SECOND

# A frame waits until the joint states reach its stamp, so one stamped in the future would look
# fresh to the safety supervisor, and the lead limit is small. A lag may be real driver latency.
_MAX_LEAD, _MAX_LAG = 0.15, 1.0  # seconds


class ArmClock:
    """Uses the arm's clock as the reference, not the host's, since a played bag has old stamps."""

    def __init__(self) -> None:
        self._offset_ns: int | None = None  # the last joint state's stamp minus its arrival
        self._max_offset = (0, 0)  # the largest offset of the last second, and when it arrived

    def add_stamp(self, stamp_ns: int, received_ns: int) -> None:
        offset_ns, (best_ns, best_at_ns) = stamp_ns - received_ns, self._max_offset
        if self._offset_ns is None or offset_ns >= best_ns or received_ns - best_at_ns > SECOND:
            self._max_offset = (offset_ns, received_ns)
        self._offset_ns = offset_ns

    def compute_clock_offset(self, stamp_ns: int, received_ns: int) -> float:
        """Seconds by which a message's clock leads, or lags if negative; 0 within the limits."""
        if self._offset_ns is None:
            return 0.0
        offset_ns = stamp_ns - received_ns
        lead = (offset_ns - self._max_offset[0]) / SECOND
        lag = (self._offset_ns - offset_ns) / SECOND
        return lead if lead > _MAX_LEAD else -lag if lag > _MAX_LAG else 0.0


class StampMonitor:
    """Compares the topics' stamps with their arrival times, which are all on one clock."""

    def __init__(self, joint_topics: list[str]) -> None:
        self._joint_topics = joint_topics
        self._samples: dict[str, deque[tuple[int, int]]] = defaultdict(
            lambda: deque(maxlen=_WINDOW_NS // _SAMPLE_PERIOD_NS)
        )

    def add_stamp(self, topic: str, stamp_ns: int, received_ns: int) -> None:
        samples = self._samples[topic]
        if not samples or abs(received_ns - samples[-1][0]) >= _SAMPLE_PERIOD_NS:
            samples.append((received_ns, received_ns - stamp_ns))

    def check_clocks(self) -> Finding | None:
        """Over the last two seconds. An offset that all topics share is the receiver's own."""
        ages = self._compute_ages()
        if not ages:
            return None
        newest, oldest = min(ages, key=ages.__getitem__), max(ages, key=ages.__getitem__)
        spread = ages[oldest] - ages[newest]
        if ages[newest] < AGE_RANGE[0] and spread > -AGE_RANGE[0]:
            return Finding(
                "FAIL" if spread > -2 * AGE_RANGE[0] else "warn",
                f"Clock fault: {newest} is stamped {-ages[newest]:.2f} s ahead of its arrival, "
                f"and {spread:.2f} s ahead of {oldest}. {CLOCK_HINT}",
            )
        # Images take time to arrive, but a joint state does not.
        is_late_joint = oldest in self._joint_topics and spread > -2 * AGE_RANGE[0]
        if is_late_joint or spread > AGE_RANGE[1]:
            return Finding(
                "FAIL" if spread > _MAX_LAG else "warn",
                f"{oldest} is stamped {spread:.2f} s behind {newest}, relative to their arrival. "
                f"Unless that is its latency, its clock is wrong. {CLOCK_HINT}",
            )
        return None

    def _compute_ages(self) -> dict[str, float]:
        end_ns = max((samples[-1][0] for samples in self._samples.values()), default=0)
        recent = {
            topic: [age for received_ns, age in samples if received_ns > end_ns - _WINDOW_NS]
            for topic, samples in self._samples.items()
        }
        return {topic: median_low(ages) / SECOND for topic, ages in recent.items() if len(ages) > 2}
