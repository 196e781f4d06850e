"""An episode of any LeRobot data set, read through a mapping."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from perception.datasets.episode_source import (
    EndEffectorTrajectory,
    EpisodeLabels,
    EpisodeMetadata,
    EpisodeReader,
)
from perception.datasets.lerobot.dataset import report_read_errors
from perception.datasets.lerobot.features import INTERVENTION_KEY
from perception.datasets.lerobot.mapping import (
    CameraMapping,
    DatasetMapping,
    GripperMapping,
)
from perception.datasets.lerobot.source import LeRobotSource
from perception.datasets.lerobot.video import decode_frames
from perception.errors import PerceptionError
from perception.geometry import Array, Pose, make_pose
from perception.intrinsics import Intrinsics
from perception.robots.names import find_wrist_link
from perception.robots.robot_model import RobotModel
from perception.ros_io.images import decompress_image
from perception.sensors.arm_state import WIDTH_RATE_WINDOW
from perception.types import SECOND, EndEffectorState, Frame, Observation
from perception.vision.nominal_camera import NOMINAL_POSE, make_nominal_intrinsics

_START_NS = SECOND  # a stamp of 0 means "unset" in ROS
_SUCCESS_KEY = "is_episode_successful"  # DROID's
_DEPTH_UNITS = {"m": 1.0, "mm": 0.001}
_MAX_DEPTH_CODE = 4095


@dataclass(frozen=True)
class MappedSource(LeRobotSource):
    """`action` is not read: its scale, frame and delay belong to the recording's controller."""

    mapping: DatasetMapping  # complete
    tool_offset: tuple[float, float, float]

    def read_metadata(self) -> EpisodeMetadata:
        cameras = self.mapping.cameras
        is_calibrated = all(camera.pose for camera in cameras.values())
        depth_keys = [camera.depth for camera in cameras.values() if camera.depth]
        settings = self.mapping.model_dump(exclude={"dataset", "episodes"}), self.tool_offset
        return EpisodeMetadata(
            self.compute_fingerprint([*cameras, *depth_keys], [], settings),
            has_depth=is_calibrated and bool(depth_keys),
            frame_count=self.entry.row_count,
            duration=self.entry.row_count / self.dataset.info.fps,
            camera_names=tuple(key.rpartition("images.")[2] for key in cameras),
            is_calibrated=is_calibrated,
        )

    def read_tool_offset(self) -> tuple[float, float, float]:
        return self.tool_offset

    def open_reader(self) -> EpisodeReader:
        arm, gripper, robot = self.mapping.arm, self.mapping.gripper, self._make_robot_model()
        assert arm
        flag_keys = {_SUCCESS_KEY, INTERVENTION_KEY} & self.dataset.info.features.keys()
        keys = ["timestamp", *self.mapping.state_keys, *flag_keys]
        columns = self.dataset.read_columns(self.entry, keys)
        timestamps = columns["timestamp"][:, 0]
        if abs(timestamps[0] * self.dataset.info.fps - 1) < 0.01:  # GR00T's rows count from 1
            timestamps -= timestamps[0]
        try:
            if not (np.isfinite(timestamps).all() and (np.diff(timestamps) > 0).all()):
                raise ValueError("its timestamps do not increase")
            joints, tcp_poses = arm.read_joints(columns), arm.read_poses(columns, robot)
            widths = np.full(len(timestamps), robot.gripper.max_width)
            if isinstance(gripper, GripperMapping):
                widths = gripper.read_widths(columns)
        except ValueError as error:
            raise PerceptionError(f"{self.location}: {error}.") from error
        poses = tcp_poses @ make_pose(self.tool_offset)
        measured = EndEffectorTrajectory(_START_NS, timestamps - timestamps[0], poses, widths)
        is_failure = _SUCCESS_KEY in columns and not columns[_SUCCESS_KEY].any()
        labels = EpisodeLabels(
            measured,
            instructions=self.dataset.read_instructions(self.entry),
            warnings=(f"`{_SUCCESS_KEY}` marks this episode as a failure.",) * is_failure,
            correction_spans=_find_spans(measured.times, columns.get(INTERVENTION_KEY)),
        )
        observations = self._read_observations(timestamps, measured, tcp_poses, joints)
        return EpisodeReader(observations, lambda: labels)

    def _make_robot_model(self) -> RobotModel:
        assert self.mapping.fingertips
        return self.mapping.fingertips.make_robot_model()

    def _read_observations(
        self,
        timestamps: Array,
        measured: EndEffectorTrajectory,
        tcp_poses: Pose,
        joints: Array | None,
    ) -> Iterator[Observation]:
        earlier_widths = measured.interpolate_width(measured.times - WIDTH_RATE_WINDOW)
        width_rates = (measured.widths - earlier_widths) / WIDTH_RATE_WINDOW
        streams = [
            (
                camera,
                self._compute_camera_poses(camera, tcp_poses),
                self.read_colors(key, timestamps),
                self._read_depths(camera.depth, timestamps) if camera.depth else None,
            )
            for key, camera in self.mapping.cameras.items()
        ]
        for row, time in enumerate(measured.times):
            stamp_ns, frames = _START_NS + round(time * SECOND), []
            for camera, poses, colors, depths in streams:
                color, depth = next(colors), next(depths) if depths else None
                height, width = color.shape[:2]
                if depth is not None and depth.shape != (height, width):
                    raise PerceptionError(
                        f"{self.location}: {camera.depth} differs in size from its colour image, "
                        "so it is not registered to it."
                    )
                intrinsics = make_nominal_intrinsics(width, height)
                if camera.intrinsics:
                    intrinsics = Intrinsics(width, height, *camera.intrinsics)
                q = None if joints is None else joints[row]
                frames.append(Frame(depth, 1.0, intrinsics, poses[row], color, stamp_ns, q))
            hand = EndEffectorState(measured.poses[row], measured.widths[row], width_rates[row])
            yield Observation(stamp_ns, tuple(frames), hand)

    def _compute_camera_poses(self, camera: CameraMapping, tcp_poses: Pose) -> Pose:
        pose, robot = camera.pose.pose if camera.pose else NOMINAL_POSE, self._make_robot_model()
        if link := camera.pose and find_wrist_link(camera.pose.parent or ""):
            link_pose = robot.forward_kinematics(robot.home, link)
            link_in_tcp = np.linalg.inv(robot.forward_kinematics(robot.home)) @ link_pose
            return np.asarray(tcp_poses @ link_in_tcp @ pose)
        return np.broadcast_to(pose, tcp_poses.shape)

    def _read_depths(self, key: str, timestamps: Array) -> Iterator[Array]:
        """Metres as float32, with 0 where invalid."""
        dataset, feature = self.dataset, self.dataset.info.features[key]
        info = feature.info or {}
        try:
            if key in self.entry.videos:
                table = _make_depth_table(info)
            else:
                scale = _DEPTH_UNITS[info["depth_unit"]]
        except KeyError as error:
            raise PerceptionError(
                f"{dataset.directory}: the unit of {key} is unknown. Its `info` lacks {error}."
            ) from error
        with report_read_errors(self.entry.data_path):
            if key in self.entry.videos:
                for frame in decode_frames(self.entry.videos[key], timestamps, dataset.info.fps):
                    codes: Array = frame.to_ndarray(format="gray12le")
                    yield table.take(codes, mode="clip")
            else:
                for data in dataset.read_encoded_images(self.entry, key):
                    image = decompress_image(np.frombuffer(data, np.uint8), cv2.IMREAD_ANYDEPTH)
                    yield np.multiply(image, scale, dtype=np.float32)


def _find_spans(times: Array, flags: Array | None) -> tuple[tuple[float, float], ...] | None:
    """The first and last time of each run of set flags. None, as for a demonstration, if none."""
    if flags is None:
        return None
    edges = np.flatnonzero(np.diff(np.r_[0, flags[:, 0] > 0, 0])).reshape(-1, 2)
    return tuple((float(times[start]), float(times[stop - 1])) for start, stop in edges) or None


def _make_depth_table(info: dict[str, Any]) -> Array:
    """Metres for each code of LeRobot's 12-bit depth videos. Both extremes are clipped values."""
    lower, upper, shift = (info[f"video.{name}"] for name in ("depth_min", "depth_max", "shift"))
    table = np.linspace(lower, upper, _MAX_DEPTH_CODE + 1, dtype=np.float32)
    if info["video.use_log"]:
        table[:] = np.geomspace(lower + shift, upper + shift, len(table)) - shift
    table[[0, -1]] = 0
    return table
