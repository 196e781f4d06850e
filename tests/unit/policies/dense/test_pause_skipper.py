import numpy as np
import pytest

from perception.policies.dense.pause_skipper import PauseSkipper
from perception.types import SECOND

MOVING = np.outer(np.arange(1, 9), (0.005, 0, 0, 0, 0, 0))
DELAYED = np.outer(np.arange(8) > 5, (0, 0, 0.03, 0, 0, 0))
STAYS_CLOSED, OPENS_LATER = np.full(8, -4.0), np.linspace(-1, 4, 8)


def run_frames(frame_count, width_rate, motions, width_logits):
    skipper = PauseSkipper()
    for index in range(frame_count):
        result = skipper.advance_chunk(index * SECOND // 10, width_rate, motions, width_logits)
    return result


@pytest.mark.parametrize(("motions", "expected_logit"), [(DELAYED, 4), (MOVING, -1)])
def test_gripper_command_is_advanced_only_if_hand_is_still(motions, expected_logit):
    assert run_frames(1, 0, motions, OPENS_LATER)[1][0] == pytest.approx(expected_logit, abs=0.01)


@pytest.mark.parametrize(
    ("frame_count", "width_rate", "expected_height"), [(10, 0, 0.03), (3, 0, 0), (10, -0.05, 0)]
)
def test_motion_is_advanced_only_after_fingers_rest(frame_count, width_rate, expected_height):
    motions, _ = run_frames(frame_count, width_rate, DELAYED, STAYS_CLOSED)
    assert motions[0, 2] == pytest.approx(expected_height)
