"""Keeps the frames that a scene comparison needs, and filters its result over time."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from perception.config.rig import Box
from perception.geometry import make_pose
from perception.robots.gripper_model import GripperModel
from perception.robots.registry import DEFAULT_ROBOT_MODEL
from perception.types import EndEffectorState
from perception.vision.point_clouds import PointCloud
from perception.vision.scene_comparison import SceneMismatch, SceneSnapshot, find_mismatch
from perception.vision.tokens import Tokens

_CELL_SIZE = (0.12, 0.12, 0.05)  # m; one keyframe is kept for each cell that the hand visits
_MAX_KEYFRAMES = 10
_PATH_CELL_SIZE = 0.02  # m, to which the hand's path is rounded
_MAX_INDEXED_PER_CALL = 4  # keyframes; a longer call would delay the next action too much
_MIN_VOTES = 2  # frames that must agree, since depth has transient outliers and holes


class GoalVerifier:
    """Call `add_frame` for every frame, and `verify` for every frame once the goal seems met."""

    def __init__(
        self,
        table_height: float,
        workspace: Box,
        tool_offset: tuple[float, float, float],
        gripper: GripperModel = DEFAULT_ROBOT_MODEL.gripper,
    ) -> None:
        self._table_height, self._workspace, self._gripper = table_height, workspace, gripper
        self._fingertip_offset = make_pose([-x for x in tool_offset])
        # Oldest first. Tokens stay on their device until a comparison needs them.
        self._keyframes: dict[tuple[float, ...], Tokens | SceneSnapshot] = {}
        self._path_cells: set[tuple[float, ...]] = set()
        self._results: list[SceneMismatch | None] = []

    def clear_frames(self) -> None:
        """Call when a person may have rearranged the scene."""
        self._keyframes.clear()
        self._path_cells.clear()

    def reset_votes(self) -> None:
        """Call before the first `verify` of each goal."""
        self._results.clear()

    def add_frame(self, tokens: Tokens) -> None:
        position = tokens.hand.pose[:3, 3]
        self._path_cells.add(tuple((position // _PATH_CELL_SIZE).tolist()))
        cell = tuple((position // _CELL_SIZE).tolist())
        self._keyframes.pop(cell, None)
        self._keyframes[cell] = tokens
        if len(self._keyframes) > _MAX_KEYFRAMES:
            # The oldest stays: the arm usually starts clear of the scene.
            del self._keyframes[list(self._keyframes)[1]]

    def build_snapshot(
        self, clouds: Sequence[PointCloud], hand: EndEffectorState | None
    ) -> SceneSnapshot:
        """`hand` is at the rig's tool point, and is None if a goal does not show it."""
        hand = hand and replace(hand, pose=hand.pose @ self._fingertip_offset)
        return SceneSnapshot(clouds, hand, self._table_height, self._workspace, self._gripper)

    def verify_goal(self, goal: SceneSnapshot) -> tuple[bool, SceneMismatch | None]:
        """Returns whether enough frames agree, and the newest frame's mismatch, if it has one."""
        pending = [(cell, x) for cell, x in self._keyframes.items() if isinstance(x, Tokens)]
        for cell, tokens in pending[:_MAX_INDEXED_PER_CALL]:
            clouds = PointCloud.list_from_tokens(tokens)
            self._keyframes[cell] = self.build_snapshot(clouds, tokens.hand)
        if len(pending) > _MAX_INDEXED_PER_CALL:
            return False, None
        snapshots = [x for x in reversed(self._keyframes.values()) if isinstance(x, SceneSnapshot)]
        hand_path = (np.array(list(self._path_cells)) + 0.5) * _PATH_CELL_SIZE
        self._results.append(mismatch := find_mismatch(goal, snapshots, hand_path))
        vote_count = sum((result is None) == (mismatch is None) for result in self._results)
        return vote_count >= _MIN_VOTES, mismatch
