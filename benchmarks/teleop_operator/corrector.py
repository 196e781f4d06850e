"""A scripted operator who watches a policy do `place`, and takes over when it goes wrong."""

from itertools import islice

import numpy as np

from benchmarks.teleop_operator.gamepad import GAMEPAD
from perception.sim.expert import SimulatedTeleoperator

_TIME_LIMIT = 45.0  # seconds
_STALL_TIME, _MIN_PROGRESS = 1.5, 0.01  # seconds in which the hand must approach by this many m
_MAX_RETREAT = 0.06  # m by which the hand may move away from its goal
_GRASP_RADIUS = 0.03  # m
_LOW_RANGE = (0.04, 0.18)  # m beside the goal, in which the hand must be above it
_MIN_CLEARANCE = 0.01  # m
_REACTION_TIME = 0.5  # seconds, in which the fingers also come to rest
_LIFT_HEIGHT = 0.08  # m, at which a corrected grasp is handed back


class _ResumingOperator(SimulatedTeleoperator):
    def __init__(self, task, seed, is_carrying):
        super().__init__(task, seed)
        self._is_closed, self._skipped_count = is_carrying, int(is_carrying)

    def _generate_waypoints(self):
        return islice(super()._generate_waypoints(), self._skipped_count, None)


class Corrector:
    """Completes only the step that failed: the grasp, or the placement."""

    def __init__(self, station, seed):
        self._station, self._task, self._world = station, station.task, station.task.world
        self._seed, self._body = seed, station.task.targets[0].body

    def run_episode(self):
        """Returns whether the task succeeded."""
        while not self._is_finished():
            self._station.tap_button(GAMEPAD.start)
            self._watch_policy()
            if not self._is_finished():
                self._take_over()
        return self._task.check_success()

    def _is_finished(self):
        return self._task.check_success() or self._task.elapsed > _TIME_LIMIT

    def _get_object_position(self):
        return self._world.data.body(self._body).xpos

    def _is_carrying(self):
        distance = np.linalg.norm(self._world.hand - self._get_object_position())
        return self._station.is_gripper_closed() and distance < _GRASP_RADIUS

    def _is_released_in_tray(self):
        return self._body in self._task.get_bodies_in_tray() and not self._is_carrying()

    def _watch_policy(self):
        """Returns when the hand stalls, strays, descends beside its goal or grasps nothing."""
        station, task, last_phase = self._station, self._task, None
        while not self._is_finished() and station.is_arm_enabled():
            station.wait()
            phase = is_carrying, is_released = self._is_carrying(), self._is_released_in_tray()
            goal = [*task.generate_waypoints(None)][int(is_carrying)].position
            offset = self._world.hand - goal
            horizontal = float(np.linalg.norm(offset[:2]))
            # The hand first moves across, and only then approaches in height.
            distance = horizontal if horizontal > _GRASP_RADIUS else abs(offset[2]) - 1
            if phase != last_phase:
                last_phase, best_distance, progress_time = phase, distance, task.elapsed + 1
                best_horizontal = horizontal
            elif distance < best_distance - _MIN_PROGRESS:
                best_distance, progress_time = distance, task.elapsed
            best_horizontal = min(best_horizontal, horizontal)
            has_stalled = task.elapsed > progress_time + _STALL_TIME * (1 + is_released)
            has_strayed = horizontal > best_horizontal + _MAX_RETREAT
            is_too_low = _LOW_RANGE[0] < horizontal < _LOW_RANGE[1] and offset[2] < _MIN_CLEARANCE
            is_empty = station.is_gripper_closed() and not is_carrying
            if has_stalled or (not is_released and (has_strayed or is_too_low or is_empty)):
                return

    def _take_over(self):
        station = self._station
        station.press_dead_man()
        station.wait(_REACTION_TIME)
        if self._is_released_in_tray():
            station.axes[GAMEPAD.z.axis] = 0.4
            station.wait(0.8)
            station.release_controls()
            station.wait(1)
            return
        was_carrying = self._is_carrying()

        def is_step_done():
            is_lifted = self._is_carrying() and self._get_object_position()[2] > _LIFT_HEIGHT
            return self._is_finished() or (is_lifted and not was_carrying)

        station.follow_expert(_ResumingOperator(self._task, self._seed, was_carrying), is_step_done)
        station.wait()
