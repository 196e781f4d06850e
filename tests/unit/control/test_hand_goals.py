import numpy as np
import pytest

from perception.control.hand_goals import HandGoalScheduler


def run_hand(requests, object_width=0.0, can_cancel=True, disable_time=None):
    """The goals and failures of 7 s, for `requests` by tick of 10 ms.

    As on the Franka Hand, a move that an object blocks ends only when it is cancelled.
    """
    scheduler, events, width, goal = HandGoalScheduler(0.08), [], 0.08, None
    for tick in range(700):
        time = tick / 100
        scheduler.add_measurement(width, time)
        if tick in requests:
            scheduler.request_width(requests[tick], time)
        if time == disable_time:
            scheduler.cancel_request()
        if (new_goal := scheduler.poll_goal(time)) is not None:
            events.append(goal := new_goal)
        if scheduler.poll_cancellation(time):
            events.append("cancel")
            if can_cancel:
                goal = scheduler.on_result(False, time)
        if goal is not None:
            width = max(object_width, width + np.clip(goal - width, -0.001, 0.001))
            if abs(width - goal) < 1e-9 or (goal == 0 and width == object_width):
                goal = scheduler.on_result(True, time)
        events += ["failure"] * scheduler.poll_failure(time)
    return events


def test_unobstructed_widths_are_moves():
    assert run_hand({0: 0.03, 200: 0.06, 300: 0, 500: 0.02}) == [0.03, 0.06, 0, 0.02]


def test_closing_ramp_becomes_one_grasp():
    requests = dict(zip(range(0, 90, 10), np.linspace(0.075, 0, 9), strict=True))
    assert run_hand(requests, object_width=0.04) == [0]


def test_blocked_move_is_replaced_by_grasp():
    assert run_hand({0: 0.03, 400: 0.06}, object_width=0.04) == [0.03, "cancel", 0, 0.06]


def test_blocked_move_is_not_followed_by_grasp_after_stop():
    assert run_hand({0: 0.03}, object_width=0.04, disable_time=0.5) == [0.03, "cancel"]


def test_failed_cancellation_is_reported_once():
    assert run_hand({0: 0.03}, 0.04, can_cancel=False) == [0.03, "cancel", "failure"]


@pytest.mark.parametrize("width", [0, 0.02, 0.04])
def test_grasp_is_not_replaced_by_narrower_goal(width):
    assert run_hand({0: 0, 200: width}, object_width=0.04) == [0]


def test_failed_opening_is_reported():
    scheduler = HandGoalScheduler(0.08)
    scheduler.add_measurement(0.02, 0)
    scheduler.request_width(0.08, 0)
    assert scheduler.poll_goal(0) == 0.08
    scheduler.on_result(False, 0.1)
    assert scheduler.poll_failure(0.1)
    assert scheduler.poll_goal(0.2) is None


def test_cancel_request_drops_grasp_queued_behind_opening():
    scheduler = HandGoalScheduler(0.08)
    scheduler.add_measurement(0.02, 0)
    scheduler.request_width(0.08, 0)
    assert scheduler.poll_goal(0) == 0.08
    assert not scheduler.cancel_request()
    scheduler.request_width(0, 0.1)
    assert scheduler.cancel_request()
    scheduler.on_result(True, 0.6)
    assert scheduler.poll_goal(0.6) is None
