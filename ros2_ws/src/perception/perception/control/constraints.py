"""Checks joint configurations against joint limits, the workspace, boxes and self-collision."""

import numpy as np

from perception.config.rig import Rig
from perception.control.end_effector import get_tool_boxes
from perception.geometry import Array
from perception.robots.shapes import cover_box_with_spheres

_MIN_SINGULAR_VALUE = 0.03  # of the Jacobian; 0.22 at home


class ConstraintChecker:
    def __init__(self, rig: Rig) -> None:
        self._robot = robot = rig.robot_model
        self._limits, self._tool, self._floor = robot.limits, rig.tool.pose, rig.floor_height
        groups, finger_spheres = robot.collision_groups, robot.gripper.finger_spheres
        self._workspace = np.array([rig.workspace.min, rig.workspace.max])
        self._keep_out = {name: np.array([box.min, box.max]) for name, box in rig.keep_out.items()}
        arm_spheres, parts = robot.get_collision_spheres()
        attached = {"a finger": finger_spheres}
        attached |= {
            f"the tool's {name}": cover_box_with_spheres(box)
            for name, box in get_tool_boxes(robot.gripper, rig.tool).items()
        }
        spheres = np.concatenate([arm_spheres, *attached.values()])
        self._centres = np.c_[spheres[:, :3], np.ones(len(spheres))]
        self._radii = spheres[:, 3]
        self._parts = np.r_[parts, np.full(len(spheres) - len(arm_spheres), robot.hand_part_index)]
        self._names = [
            "the hand" if part == robot.hand_part_index else f"link {part}" for part in parts
        ]
        self._names += [name for name, group in attached.items() for _ in group]

        # The fixed links may touch the table. So may the fingers, which the workspace bounds.
        self._floor_margins = np.where(self._parts < groups.fixed_part_count, -np.inf, self._radii)
        self._floor_margins[len(arm_spheres) : len(arm_spheres) + len(finger_spheres)] = -0.004
        self._is_base = np.isin(self._parts, groups.base_parts)
        self._is_wrist = np.isin(self._parts, groups.wrist_parts)
        self._is_forearm = np.isin(self._parts, groups.forearm_parts)
        self._is_attached = np.arange(len(spheres)) >= len(arm_spheres)

    def find_violation(self, q: Array) -> str | None:
        """The first constraint that any of the joint configurations `q` [T, J] violates."""
        if (exceeded := ~((self._limits.lower <= q) & (q <= self._limits.upper))).any():
            return f"joint {exceeded.any(0).argmax() + 1} is past its limit"
        groups = self._robot.collision_groups
        if q[:, groups.wrist_joint_index].min() < groups.min_wrist_angle:
            return f"the hand is at link {groups.wrist_joint_index}"
        tcp, J = self._robot.compute_jacobian(q)
        hand = (tcp @ self._tool)[:, :3, 3]
        if ((hand < self._workspace[0]) | (hand > self._workspace[1])).any():
            return "the hand is outside the rig's workspace"
        if np.linalg.eigvalsh(J @ J.swapaxes(1, 2)).min() < _MIN_SINGULAR_VALUE**2:
            return "the arm is at a singularity"

        poses = self._robot.compute_part_poses(q)[:, self._parts, :3]
        centres = np.einsum("tsij,sj->tsi", poses, self._centres)
        if (too_low := (centres[..., 2] - self._floor_margins < self._floor).any(0)).any():
            return f"{self._names[too_low.argmax()]} is at the table"
        for name, box in self._keep_out.items():
            inside = (np.linalg.norm(centres - centres.clip(*box), axis=2) < self._radii).any(0)
            if inside[self._parts > 0].any():
                return f"{self._names[np.flatnonzero(inside)[-1]]} is at the keep-out box {name}"
        for first, second in (
            (self._is_base, self._is_wrist),
            (self._is_forearm, self._is_attached),
        ):
            a, b = centres[:, first], centres[:, second]
            squares = (a * a).sum(2)[..., None] + (b * b).sum(2)[:, None] - 2 * a @ b.swapaxes(1, 2)
            if (
                overlaps := squares.min(0) < (self._radii[first, None] + self._radii[second]) ** 2
            ).any():
                i, j = np.argwhere(overlaps)[0]
                names = (self._names[np.flatnonzero(s)[k]] for s, k in ((second, j), (first, i)))
                return " is at ".join(names)
        return None
