"""The stack without ROS 2: arrays in, tokens or actions out.

There is no safety supervisor here: an action chunk has no speed or workspace limit.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from perception.engines.runtime import choose_runtime
from perception.errors import InputError, PerceptionError
from perception.geometry import Array, make_pose
from perception.intrinsics import Intrinsics
from perception.policies.factory import load_model
from perception.policies.instruction_policy import InstructionPolicy
from perception.policies.pipeline import InferencePipeline, create_pipeline
from perception.robots.registry import DEFAULT_ROBOT_MODEL
from perception.ros_io.images import check_size
from perception.sensors.arm_state import ArmStateBuffer
from perception.types import SECOND, ActionChunk, Frame, Observation
from perception.vision.tokens import Tokens

__all__ = ["ActionChunk", "Frame", "PerceptionError", "Pipeline", "Tokens", "make_frame"]

_MAX_DEPTH = 50.0  # m; depth that mostly exceeds this is in other units


def make_frame(color: ArrayLike, depth: ArrayLike, matrix: ArrayLike, pose: ArrayLike) -> Frame:
    """One camera's undistorted images, pixel for pixel. They are not copied unless they must be.

    Args:
        color: [H, W, 3] uint8, RGB.
        depth: [H, W] along the optical axis: uint16 millimetres, or float metres. 0 or NaN is none.
        matrix: [3, 3], the intrinsics.
        pose: [4, 4] of the optical frame (z forward, y down) in the arm's base frame, in metres.
    """
    color, depth = np.ascontiguousarray(color), np.ascontiguousarray(depth)
    if color.dtype != np.uint8 or color.shape[2:] != (3,):
        raise InputError(f"color must be [H, W, 3] uint8, not {color.shape} {color.dtype}")
    height, width = color.shape[:2]
    check_size(width, height)
    is_metric = depth.dtype.kind == "f"
    if depth.shape != (height, width) or not (is_metric or depth.dtype == np.uint16):
        raise InputError(
            f"depth must be {height, width} uint16 or float, not {depth.shape} {depth.dtype}"
        )
    samples = np.nan_to_num(depth[::16, ::16], posinf=0)
    if is_metric and (samples > _MAX_DEPTH).sum() > (samples > 0).sum() / 2:
        raise InputError("float depth must be in metres, and this seems to be in millimetres")
    (fx, _, cx), (_, fy, cy), last = _to_finite_array(matrix, "matrix", 3, 3).tolist()
    if min(fx, fy) <= 0 or not (0 < cx < width and 0 < cy < height) or last != [0, 0, 1]:
        raise InputError(
            "matrix must be [[fx, 0, cx], [0, fy, cy], [0, 0, 1]], for this image size"
        )
    pose = _to_finite_array(pose, "pose", 4, 4)
    rotation = pose[:3, :3]
    is_rigid = (
        np.allclose(rotation @ rotation.T, np.eye(3), atol=0.01) and np.linalg.det(rotation) > 0
    )
    if not is_rigid or (pose[3] != (0, 0, 0, 1)).any() or np.abs(pose).max() > 10:
        raise InputError("pose must be a rotation, with a translation in metres in its last column")
    intrinsics = Intrinsics(width, height, fx, fy, cx, cy)
    if is_metric:
        return Frame(depth.astype(np.float32, copy=False), 1.0, intrinsics, pose, color, 0)
    return Frame(depth, 0.001, intrinsics, pose, color, 0)


class Pipeline:
    """A policy's stages and their state."""

    def __init__(
        self, model: str | Path | None = None, cameras: int = 1, engine: str = "auto"
    ) -> None:
        """`model` is a policy's directory, or None for the shipped one."""
        if cameras not in (1, 2, 3):
            raise PerceptionError("There may be one to three cameras.")
        loaded = load_model(None if model is None else Path(model).expanduser(), "policy")
        self._pipeline: InferencePipeline[InstructionPolicy] = create_pipeline(
            loaded, cameras, choose_runtime(engine)
        )
        self._camera_count = cameras
        self._arm = ArmStateBuffer(make_pose(loaded.config.tool), DEFAULT_ROBOT_MODEL)
        self._last_ns = -1
        self._newest: Tokens | None = None
        self._chunk: ActionChunk | None = None  # for `_newest`
        self._has_acted = False

    @property
    def holding(self) -> str:
        """Why the last chunk was a hold. Empty if it was not."""
        return str(self._pipeline.policy.hold or "")

    @property
    def task(self) -> str:
        """The trained task that the instruction was read as. Empty if it was refused."""
        return self._pipeline.policy.task

    def instruct(self, text: str) -> str:
        """Returns `task`. Raises PerceptionError, and holds, unless `text` means a trained task."""
        policy = self._pipeline.policy
        policy.set_instruction(text)
        if policy.refusal:
            raise PerceptionError(str(policy.refusal))
        return policy.task

    def set_enabled(self, is_enabled: bool) -> None:
        """Whether the arm follows the chunks, as it does by default. If not, no hold latches."""
        self._pipeline.policy.is_enabled = is_enabled

    def forget(self) -> None:
        """Start a new episode."""
        self._pipeline.reset()
        self._arm.clear()
        self._newest, self._last_ns = None, -1

    def tokens(
        self, frames: Frame | Sequence[Frame], joints: ArrayLike, width: float, time: float
    ) -> Tokens:
        """
        Args:
            frames: One for each camera, always in the same order.
            joints: The arm's seven angles when they were taken, in radians.
            width: Between the fingers, in metres.
            time: Seconds on any clock. If it goes back, a new episode starts.
        """
        views = (frames,) if isinstance(frames, Frame) else tuple(frames)
        if len(views) != self._camera_count:
            raise InputError(f"this pipeline has {self._camera_count} cameras, not {len(views)}")
        q = _to_finite_array(joints, "joints", DEFAULT_ROBOT_MODEL.joint_count)
        max_width = DEFAULT_ROBOT_MODEL.gripper.max_width
        if np.abs(q).max() > 2 * np.pi or not -0.005 <= width <= 1.1 * max_width:
            raise InputError("joints must be in radians, and width in metres")
        if not 0 <= time < 2**32:
            raise InputError("time must be in seconds, and not negative")
        if (stamp_ns := round(time * SECOND)) == self._last_ns:
            raise InputError("time must advance from frame to frame")
        if stamp_ns < self._last_ns:
            self.forget()
        if self._has_acted and self._newest and self._newest.memory.is_inserted:
            self.act(self._newest)  # the policy needs every frame in the memory bank
        self._last_ns = stamp_ns
        self._arm.add_sample(stamp_ns, None, width)
        observation = Observation(
            stamp_ns, views, self._arm.compute_end_effector_state(stamp_ns, q)
        )
        self._newest, self._chunk = self._pipeline.vision(observation), None
        return self._newest

    def act(self, tokens: Tokens) -> ActionChunk:
        """The policy's action chunk for the newest tokens."""
        if tokens is not self._newest:
            raise InputError("only the newest tokens can be acted on")
        self._has_acted, self._chunk = True, self._chunk or self._pipeline.policy(tokens)
        return self._chunk


def _to_finite_array(values: ArrayLike, name: str, *shape: int) -> Array:
    array = np.asarray(values, dtype=float)
    if array.shape != shape or not np.isfinite(array).all():
        raise InputError(f"{name} must be finite numbers in the shape {shape}")
    return array
