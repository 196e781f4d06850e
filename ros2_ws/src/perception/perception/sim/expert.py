"""Scripted demonstrators. They read the simulator state, which no model does."""

from collections.abc import Iterator

import numpy as np

from perception.control.motion_planner import LOOKAHEAD
from perception.errors import PerceptionError
from perception.geometry import Array, compute_rotation_vector
from perception.robots.franka import FRANKA_HAND
from perception.sim.tasks.base import POSITION_TOLERANCE, ExpertWaypoint, Task
from perception.types import ActionChunk

_METRES_PER_RADIAN = 0.1  # converts an orientation error to a position error
_MIN_ORIENTED_X = 0.34  # m; nearer to the base, joint 4 may not allow a detour's orientation
_WORKSPACE = np.array([[0.25, -0.36, 0.01], [0.75, 0.36, 0.5]])


class ScriptedExpert:
    """Moves through a task's waypoints, and then raises the hand."""

    max_step = 0.07  # m from the hand to its commanded pose, which sets the speed
    hover_height = 0.12  # m above a waypoint, to clear the tray and the clutter

    def __init__(self, task: Task) -> None:
        self._task, self._world = task, task.world
        self._is_closed = task.start_width < FRANKA_HAND.max_width
        self._targets = self._generate_targets()

    def select_action(self) -> ActionChunk:
        target = next(self._targets)
        hand = self._world.hand
        displacement = target.position - hand
        displacement *= min(1.0, self.max_step / (np.linalg.norm(displacement) + 1e-9))
        pose = target._replace(position=hand + displacement).pose
        widths = np.full(2, 0.0 if self._is_closed else FRANKA_HAND.max_width)
        return ActionChunk(
            self._world.now_ns, np.array([0, LOOKAHEAD]), np.stack([pose] * 2), widths
        )

    def _generate_waypoints(self) -> Iterator[ExpertWaypoint]:
        return self._task.generate_waypoints(None)

    def _generate_targets(self) -> Iterator[ExpertWaypoint]:
        """Yield one target pose for each control step."""
        waypoint = None
        for waypoint in self._generate_waypoints():
            yield from self._move_to(waypoint)
            yield from self._actuate_gripper(waypoint)
        if waypoint is None:
            raise PerceptionError(
                f"{type(self._task).__name__}.generate_waypoints yielded no waypoint."
            )
        retreat = waypoint._replace(position=waypoint.position + (0, 0, self.hover_height))
        while True:
            yield retreat

    def _move_to(self, waypoint: ExpertWaypoint) -> Iterator[ExpertWaypoint]:
        start = self._world.hand
        while True:
            hand = self._world.hand
            if waypoint.straight:
                position = _interpolate_line(start, hand, waypoint.position)
            else:
                position = self._compute_arc_target(hand, waypoint)
            yield waypoint._replace(position=position)
            distance = float(np.linalg.norm(waypoint.position - self._world.hand))
            if max(distance, self._compute_orientation_error(waypoint)) < waypoint.tolerance:
                return

    def _compute_orientation_error(self, waypoint: ExpertWaypoint) -> float:
        """Return the error as an equivalent distance in m, or 0 for a waypoint without `tilt`."""
        if waypoint.tilt is None:
            return 0.0
        rotation = compute_rotation_vector(self._world.hand_pose, waypoint.pose)
        return _METRES_PER_RADIAN * float(np.linalg.norm(rotation))

    def _actuate_gripper(self, waypoint: ExpertWaypoint) -> Iterator[ExpertWaypoint]:
        if waypoint.closed != self._is_closed:
            self._is_closed, initial_width, previous_width = (
                waypoint.closed,
                self._world.width,
                np.inf,
            )
            while (
                abs(self._world.width - initial_width) < 0.004
                or abs(self._world.width - previous_width) > 0.002
            ):
                previous_width = self._world.width
                yield waypoint

    def _compute_arc_target(self, hand: Array, waypoint: ExpertWaypoint) -> Array:
        """Move up, across and down: the height is proportional to the xy or orientation error."""
        target = waypoint.position
        xy_error = target[:2] - hand[:2]
        error = max(float(np.linalg.norm(xy_error)), self._compute_orientation_error(waypoint))
        height = min(self.hover_height, 4 * max(0.0, error - 0.006))
        height_deficit = target[2] + height - hand[2]
        xy_gain = np.clip(1 - (height_deficit - 0.02) / 0.05, 0, 1)
        return np.array([*(hand[:2] + xy_gain * xy_error), target[2] + height])


def _interpolate_line(start: Array, hand: Array, target: Array) -> Array:
    """Return a point on the line to `target`, 3 cm ahead of the hand."""
    remaining = max(0.0, float(np.linalg.norm(target - hand)) - 0.03)
    return np.asarray(
        target + (start - target) * remaining / (np.linalg.norm(start - target) + 1e-9)
    )


class SimulatedTeleoperator(ScriptedExpert):
    """Imitates joystick teleoperation: uneven speed, pauses, drift, detours at varying heights,
    overshoot and occasional regrasps.
    """

    def __init__(self, task: Task, seed: int) -> None:
        super().__init__(task)
        self._rng = np.random.default_rng([seed, 3])
        self._mean_step = self._rng.uniform(0.03, 0.06)

    def _generate_waypoints(self) -> Iterator[ExpertWaypoint]:
        rng = self._rng
        for waypoint in self._task.generate_waypoints(rng):
            # An operator aims more carefully where the tolerance is tight.
            noise_scale = min(1.0, waypoint.tolerance / POSITION_TOLERANCE)
            noise = noise_scale * rng.normal(0, (0.002, 0.002, 0.001))
            waypoint = waypoint._replace(position=waypoint.position + noise)
            if waypoint.closed and not self._is_closed and rng.random() < 0.25:
                yield waypoint._replace(
                    position=waypoint.position + (*rng.normal(0, 0.002, 2), 0.008)
                )
                release = waypoint._replace(closed=False, straight=True)
                yield release._replace(position=self._world.hand)
                yield release._replace(position=self._world.hand + (0, 0, 0.04))
            yield waypoint

    def _move_to(self, waypoint: ExpertWaypoint) -> Iterator[ExpertWaypoint]:
        rng, self.hover_height = self._rng, self._rng.uniform(0.1, 0.18)
        displacement = (waypoint.position - self._world.hand) * (1, 1, 0)
        distance, detours = float(np.linalg.norm(displacement)), []
        if distance > 0.1 and not waypoint.straight:
            if rng.random() < 0.4:
                lateral = np.cross(displacement, (0, 0, rng.normal(0, 0.3)))
                detours.append(((lateral - displacement / 2 + (0, 0, self.hover_height)), 0.04))
            if rng.random() < 0.5:
                detours.append(
                    (displacement / distance * rng.uniform(0.015, 0.04) + (0, 0, 0.09), 0.012)
                )
        elif distance > 0.1 and rng.random() < 0.5:
            detours.append(
                (displacement / distance * rng.uniform(0.005, 0.015), waypoint.tolerance)
            )
        drift, log_speed = np.zeros(3), 0.0
        for offset, tolerance in [*detours, (np.zeros(3), waypoint.tolerance)]:
            position = (waypoint.position + offset).clip(*_WORKSPACE)
            if waypoint.tilt is not None:
                position[0] = max(position[0], min(_MIN_ORIENTED_X, waypoint.position[0]))
            leg = waypoint._replace(position=position, tolerance=tolerance)
            for target in super()._move_to(leg):
                if rng.random() < 0.025:
                    yield from [self._get_pause_target(waypoint)] * rng.integers(4, 14)
                drift = 0.8 * drift + rng.normal(0, 0.03, 3)
                log_speed = 0.8 * log_speed + rng.normal(0, 0.2)
                self.max_step = self._mean_step * np.exp(log_speed)
                remaining = min(0.2, float(np.linalg.norm(waypoint.position - self._world.hand)))
                deviation = drift * remaining * (0.3 if waypoint.straight else 1)
                yield target._replace(position=target.position + deviation)

    def _get_pause_target(self, waypoint: ExpertWaypoint) -> ExpertWaypoint:
        if waypoint.tilt is None:
            return waypoint._replace(position=self._world.hand, yaw=self._world.hand_yaw)
        return ExpertWaypoint.from_pose(self._world.hand_pose, waypoint.closed)
