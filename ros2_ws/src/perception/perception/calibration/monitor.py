"""Confirms each camera's pose against the arm, and then detects that the camera has moved."""

from collections import deque
from collections.abc import Generator, Sequence
from dataclasses import replace

import numpy as np

from perception.calibration.extrinsics_monitor import ExtrinsicsMonitor
from perception.calibration.scene_motion import SceneMotionDetector
from perception.calibration.surfaces import TablePlane, average_depth, find_table_plane
from perception.calibration.verification import (
    PoseAssessment,
    PoseEvidence,
    ReferenceView,
    assess_pose,
)
from perception.config.rig import CameraConfig, Rig
from perception.geometry import Pose, transform_points
from perception.sensors.depth_geometry import unproject_depth
from perception.types import SECOND, Frame, Observation

_MIN_FRAME_COUNT, _MAX_FRAME_COUNT = 4, 8  # whose depth is averaged
_MAX_JOINT_MOTION = 0.002  # rad between frames that are averaged
_RETRY_PERIOD_NS = SECOND // 2  # from the end of one assessment to the start of the next
_SCENE_CHECK_PERIOD_NS = SECOND // 5
_MAX_VELOCITY_FRACTION = 0.6  # of the joints' limits; the supervisor commands at most 0.5
_NEVER_NS = -(2**62)
_MAX_TABLE_COUNT, _MIN_TABLE_ANGLE = 12, np.radians(8)
_MAX_OFFSET_RATIO = 3.0  # times `max_shift`, by which a pose may displace the arm

_OPT_OUT = "`verify_pose: false`"
_CALIBRATE = "run `perception calibrate`, correct its `pose` in the rig and start again"


def describe_fault(name: str, camera: CameraConfig, assessment: PoseAssessment) -> str:
    """Why a camera that is not confirmed prevents enabling, and the remedy."""
    opt_out = f"To enable the arm without this check, add {_OPT_OUT} under `cameras: {name}:`"
    if camera.depth is None:
        return f"its pose cannot be confirmed, because it has no `depth`. {opt_out}"
    if assessment.status == "wrong":
        return f"its pose is wrong: {assessment.reason}. Put it back, or {_CALIBRATE}. {opt_out}"
    return (
        f"its pose is not confirmed: {assessment.reason}. Guide the arm into its view and hold it "
        "still, or let it see objects that a confirmed camera sees. Tilt a wrist camera over the "
        "table in several directions, with the rig's `table` set. If the arm is in view, "
        f"{_CALIBRATE}. {opt_out}"
    )


def _is_discontinuous(previous: Frame, frame: Frame, rig: Rig) -> bool:
    """Whether the joints have jumped, as they do when a simulator starts a new scene."""
    assert previous.joints is not None
    assert frame.joints is not None
    seconds = abs(frame.stamp_ns - previous.stamp_ns) / SECOND
    max_motion = _MAX_VELOCITY_FRACTION * rig.robot_model.limits.velocity * seconds
    return bool((np.abs(frame.joints - previous.joints) > max_motion + _MAX_JOINT_MOTION).any())


class CameraPoseMonitor:
    """One thread calls `update`. Any thread may call the getters."""

    def __init__(self, rig: Rig) -> None:
        self._rig = rig
        self._cameras = {name: _CameraState(name, rig) for name in rig.cameras}
        self._assessment: Generator[None, None, None] | None = None  # the one in progress

    def update(self, observation: Observation) -> None:
        """Call it for every observation. It limits its own work for each call."""
        self._add_frames(observation)
        if self._assessment is None:
            due = [state for state in self._cameras.values() if state.is_assessment_due]
            if not due:
                return
            state = min(due, key=lambda state: state.assessed_ns)
            self._assessment = self._assess_camera(state, observation)
        if next(self._assessment, True):
            self._assessment = None

    def assess_cameras(self, observations: Sequence[Observation]) -> dict[str, PoseAssessment]:
        """Assess every camera at once, whatever its `verify_pose`. `observations` is not empty."""
        for observation in observations:
            self._add_frames(observation)
        for _ in self._cameras:  # a camera may need another to be confirmed first
            for state in self._cameras.values():
                if state.has_frames and state.last_assessment.status != "confirmed":
                    for _step in self._assess_camera(state, observations[-1]):
                        pass
        return {name: state.last_assessment for name, state in self._cameras.items()}

    def get_fault(self, camera_name: str) -> str | None:
        """Why the arm must not move: the pose is not confirmed, or the camera has moved."""
        return self._cameras[camera_name].fault

    def get_shift(self, camera_name: str) -> float:
        """Metres by which the camera seems to have moved since the start."""
        return self._cameras[camera_name].shift

    def _add_frames(self, observation: Observation) -> None:
        for state, frame in zip(self._cameras.values(), observation.frames, strict=True):
            state.add_frame(frame, self._get_finger_width(observation))

    def _get_finger_width(self, observation: Observation) -> float | None:
        return None if self._rig.gripper.type == "none" else observation.hand.width

    def _assess_camera(
        self, state: "_CameraState", observation: Observation
    ) -> Generator[None, None, None]:
        others = [other for other in self._cameras.values() if other is not state]
        frame, table = state.observe_scene()
        references = [other.create_reference() for other in others if other.is_reference]
        finger_width = self._get_finger_width(observation)
        evidence = PoseEvidence(
            self._rig.robot_model,
            frame,
            [*state.tables],
            table,
            references,
            finger_width,
            self._rig.table,
        )
        yield
        state.apply_assessment((yield from assess_pose(evidence, state.max_offset)), evidence)


class _CameraState:
    def __init__(self, name: str, rig: Rig) -> None:
        self._name, self._rig, self._camera = name, rig, rig.cameras[name]
        self._frames: deque[Frame] = deque(maxlen=_MAX_FRAME_COUNT)
        self.last_assessment = PoseAssessment("unconfirmed", "its first frames are being checked")
        self._confirmed: PoseAssessment | None = None
        self._has_moved = False
        self._reset_detectors(rig.simulated)
        self.tables: deque[TablePlane] = deque(maxlen=_MAX_TABLE_COUNT)
        self.max_offset = _MAX_OFFSET_RATIO * self._camera.max_shift
        self.assessed_ns = _NEVER_NS
        self.fault = self._describe_fault()

    @property
    def shift(self) -> float:
        return max(self._arm_detector.shift, self._scene_detector.shift)

    @property
    def has_frames(self) -> bool:
        return bool(self._frames)

    @property
    def is_reference(self) -> bool:
        return self._confirmed is not None and self.fault is None and self.has_frames

    @property
    def is_assessment_due(self) -> bool:
        if len(self._frames) < _MIN_FRAME_COUNT or not (self._is_pending or self._has_moved):
            return False
        return abs(self._frames[-1].stamp_ns - self.assessed_ns) >= _RETRY_PERIOD_NS

    @property
    def _is_pending(self) -> bool:
        return self._camera.verify_pose and self._confirmed is None

    @property
    def _correction(self) -> Pose:
        return self._confirmed.correction if self._confirmed else np.eye(4)

    def add_frame(self, frame: Frame, finger_width: float | None) -> None:
        if frame.depth is None or frame.joints is None:
            return
        previous = self._frames[-1] if self._frames else None
        self._frames.append(frame)
        if previous and not self._has_moved and _is_discontinuous(previous, frame, self._rig):
            self._scene_detector = SceneMotionDetector(
                self._rig.robot_model, self._camera.max_shift
            )
        corrected = self._correct_pose(frame)
        if not self._is_pending:
            self._arm_detector.update(corrected)
        if previous and self._is_scene_check_due(frame, previous):
            self._scene_detector.update(
                corrected,
                self._correct_pose(previous),
                finger_width,
                self._arm_detector.is_arm_in_position,
            )
        has_moved = self._scene_detector.has_moved or self._arm_detector.fault is not None
        if has_moved and not self._has_moved:
            self.tables.clear()
        if has_moved and self._is_pending:  # the user may be adjusting the camera
            self._reset_detectors(self._rig.simulated)
        else:
            self._has_moved = has_moved
        self.fault = self._describe_fault()

    def observe_scene(self) -> tuple[Frame, TablePlane | None]:
        """The averaged frame and its table, which replaces any from a similar orientation."""
        frame = self._average_frames()
        if table := find_table_plane(frame):
            others = [x for x in self.tables if x.normal @ table.normal < np.cos(_MIN_TABLE_ANGLE)]
            self.tables = deque([*others, table], maxlen=_MAX_TABLE_COUNT)
        return frame, table

    def create_reference(self) -> ReferenceView:
        assert self._confirmed is not None
        frame = self._correct_pose(self._average_frames())
        return ReferenceView(frame, find_table_plane(frame), self._confirmed.covariance)

    def apply_assessment(self, assessment: PoseAssessment, evidence: PoseEvidence) -> None:
        self.last_assessment, self.assessed_ns = assessment, self._frames[-1].stamp_ns
        if assessment.status != "confirmed":
            return
        if self._is_pending:
            is_accepted = self._scene_detector.is_steady
        else:
            is_accepted = self._has_moved and self._is_restored(assessment, evidence.frame)
        if is_accepted:
            self._confirmed, self._has_moved = self._confirmed or assessment, False
            self._reset_detectors(assessment.uses_hulls)
            self.fault = self._describe_fault()

    def _is_scene_check_due(self, frame: Frame, previous: Frame) -> bool:
        """A camera at rest keeps its view, so it is checked half as often until it moves."""
        is_idle = self._scene_detector.is_steady and np.allclose(
            frame.pose, previous.pose, atol=1e-4
        )
        elapsed_ns = abs(frame.stamp_ns - self._scene_checked_ns)
        if elapsed_ns < _SCENE_CHECK_PERIOD_NS * (2 if is_idle else 1):
            return False
        self._scene_checked_ns: int = frame.stamp_ns
        return True

    def _is_restored(self, assessment: PoseAssessment, frame: Frame) -> bool:
        """Whether the camera is back at the pose that it had before it moved."""
        points = unproject_depth(frame, 8)
        shifts = transform_points(assessment.correction, points) - transform_points(
            self._correction, points
        )
        return bool(np.median(np.linalg.norm(shifts, axis=1)) < self._camera.max_shift / 2)

    def _average_frames(self) -> Frame:
        last = self._frames[-1]
        assert last.joints is not None
        return average_depth(
            [
                frame
                for frame in self._frames
                if frame.intrinsics == last.intrinsics
                and np.abs(frame.joints - last.joints).max() < _MAX_JOINT_MOTION
            ]
        )

    def _correct_pose(self, frame: Frame) -> Frame:
        return replace(frame, pose=frame.pose @ self._correction)

    def _reset_detectors(self, uses_hulls: bool) -> None:
        self._arm_detector = ExtrinsicsMonitor(
            self._rig.robot_model, self._camera.max_shift, uses_hulls, self._rig.floor_height
        )
        self._scene_detector = SceneMotionDetector(self._rig.robot_model, self._camera.max_shift)
        self._scene_checked_ns = _NEVER_NS

    def _describe_fault(self) -> str | None:
        if self._is_pending:
            return describe_fault(self._name, self._camera, self.last_assessment)
        if self._scene_detector.has_moved and not self._arm_detector.fault:
            shift = self._scene_detector.shift
            distance = f" by {1e3 * shift:.0f} mm" if shift > self._camera.max_shift else ""
            return (
                f"it has been bumped or has slipped: what it sees has moved{distance}. "
                f"Put it back, or {_CALIBRATE}"
            )
        return self._arm_detector.fault
