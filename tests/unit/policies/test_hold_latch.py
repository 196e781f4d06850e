import pytest

from perception.policies.hold import Hold, HoldReason
from perception.policies.hold_latch import HoldLatch
from perception.types import SECOND

MOVE, WAIT, DONE = None, Hold(HoldReason.TARGET_NOT_FOUND, "not found"), Hold(HoldReason.DONE)
LATCHED_WAIT = Hold(
    HoldReason.TARGET_NOT_FOUND,
    "not found; latched after 3 s. To resume, give another instruction or call /perception/forget",
)


def run_frames(latch, reasons, start=0):
    """Feeds one reason per frame at 10 Hz, from frame index `start`. Returns the last result."""
    for index, reason in enumerate(reasons, start):
        result = latch.update(index * SECOND // 10, reason)
    return result


@pytest.mark.parametrize(
    ("reasons", "expected"),
    [
        ([WAIT] * 30, MOVE),
        ([WAIT] * 31, LATCHED_WAIT),
        ([DONE] * 20, MOVE),
        ([DONE] * 21, DONE),
        ([DONE, WAIT] * 8 + [WAIT] * 15, LATCHED_WAIT),
        (([WAIT] * 20 + [MOVE]) * 2, LATCHED_WAIT),
        (([WAIT] * 20 + [MOVE] * 5) * 4, MOVE),
    ],
)
def test_update_latches_only_after_timeout(reasons, expected):
    assert run_frames(HoldLatch(), [*reasons, MOVE]) == expected


def test_update_counts_gap_between_frames_as_wait():
    latch = HoldLatch()
    latch.update(0, WAIT)
    assert latch.update(12 * SECOND, MOVE) == LATCHED_WAIT


@pytest.mark.parametrize("reason", [WAIT, DONE])
def test_update_ignores_time_while_disabled(reason):
    latch = HoldLatch()
    latch.is_enabled = False
    assert run_frames(latch, [reason] * 120) == reason
    latch.is_enabled = True
    assert run_frames(latch, [reason, MOVE], start=120) == MOVE


def test_reset_releases_latch_and_enabling_does_not():
    latch = HoldLatch()
    run_frames(latch, [WAIT] * 40)
    for index, is_enabled in enumerate([False, True], 40):
        latch.is_enabled = is_enabled
        assert run_frames(latch, [MOVE], start=index) == LATCHED_WAIT
    latch.reset()
    assert run_frames(latch, [MOVE], start=42) == MOVE
