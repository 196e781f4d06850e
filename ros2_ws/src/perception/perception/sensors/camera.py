"""Converts one camera's messages to calibrated frames."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np

from perception.config.calibration_files import ExtrinsicsConfig
from perception.config.rig import SensorsConfig, get_info_topic
from perception.errors import InputError
from perception.geometry import Array, Pose
from perception.intrinsics import Intrinsics
from perception.robots.names import find_wrist_link
from perception.ros_io import camera_info
from perception.ros_io.images import decode_color, decode_depth
from perception.ros_io.messages import CAMERA_INFO, get_image_type
from perception.ros_io.transforms import TransformTree
from perception.sensors.approximate_time import ApproximateTimeSynchronizer, ImagePair
from perception.sensors.arm_state import ArmStateBuffer
from perception.sensors.frame_checks import validate_depth, validate_optical_frame
from perception.sensors.registration import DepthRegistration, to_metres
from perception.types import SECOND, Frame
from perception.utils.time_buffer import DataUnavailableError

_get_registration = lru_cache(maxsize=3)(DepthRegistration)


@contextmanager
def _prefix_errors(topic: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{topic}: {error}.") from error


class CameraInput:
    def __init__(
        self,
        name: str,
        sensors: SensorsConfig,
        tree: TransformTree,
        arm: ArmStateBuffer,
        is_published: Callable[[str], bool],
    ) -> None:
        self.name = name
        self._camera = camera = sensors.cameras[name]
        self._base_frame, self._robot = sensors.base_frame, sensors.robot_model
        self._extrinsics = camera.pose.pose if camera.pose else None
        self._tree, self._arm, self._is_published = tree, arm, is_published
        self.color_topic = sensors.resolve_topic(camera.color)
        self.depth_topic = sensors.resolve_topic(camera.depth) if camera.depth else None
        self.info_topic = sensors.resolve_topic(camera.info or get_info_topic(camera.color))
        self.depth_info_topic = sensors.resolve_topic(
            camera.depth_info or get_info_topic(camera.depth or camera.color)
        )
        self.synchronizer = ApproximateTimeSynchronizer(
            camera.depth is not None, round(camera.max_skew * SECOND)
        )
        self._infos: dict[str, Any] = {}
        self._is_depth_checked = self._is_frame_id_checked = False
        self._wrist_link = camera.pose and find_wrist_link(
            camera.pose.parent or "", sensors.base_frame
        )
        # `perception calibrate` puts each camera at the base's origin until its pose is known.
        self.has_pose = camera.pose != ExtrinsicsConfig.from_pose(np.eye(4))
        self.uses_tf_pose = camera.pose is None

    @property
    def topics(self) -> dict[str, str]:
        """Each topic that the camera reads, with its type."""
        topics = {self.color_topic: get_image_type(self.color_topic), self.info_topic: CAMERA_INFO}
        if self.depth_topic:
            topics[self.depth_topic] = get_image_type(self.depth_topic)
            topics[self.depth_info_topic] = CAMERA_INFO
        return topics

    def add_info(self, topic: str, message: Any) -> None:
        self._infos[topic] = message

    def build_frame(self, pair: ImagePair, is_final: bool) -> Frame:
        """Raises DataUnavailableError until the frame's calibration and pose have arrived."""
        try:
            pose = self._compute_pose(pair, is_final)
            intrinsics = self._get_color_intrinsics()
            depth_calibration = self._get_depth_calibration(pair, is_final)
        except DataUnavailableError as reason:
            raise DataUnavailableError(
                f"camera {self.name}: {reason}", reason.is_permanent
            ) from None
        with _prefix_errors(self.color_topic):
            color = decode_color(pair.color)
            _check_resolution(color, intrinsics)
            if self.uses_tf_pose and not self._is_frame_id_checked:
                frame_id = pair.color.header.frame_id
                validate_optical_frame(frame_id, pose, self._tree.find_optical_child(frame_id))
                self._is_frame_id_checked = True
        q = self._arm.interpolate_angles(pair.stamp_ns, is_final)
        if self.depth_topic is None:
            return Frame(None, 1.0, intrinsics, pose, color, pair.stamp_ns, q)

        with _prefix_errors(self.depth_topic):
            depth = decode_depth(pair.depth)
            scale = self._camera.depth_scale or (0.001 if depth.dtype == np.uint16 else 1.0)
            is_unit_assumed = depth.dtype == np.uint16 and self._camera.depth_scale is None
            _check_resolution(depth, depth_calibration[0] if depth_calibration else intrinsics)
        if depth_calibration:
            registration = _get_registration(depth_calibration[0], intrinsics)
            depth, scale = registration(to_metres(depth, scale), depth_calibration[1]), 1.0
        frame = Frame(depth, scale, intrinsics, pose, color, pair.stamp_ns, q)
        if not self._is_depth_checked:  # units do not change, so the first plausible frame decides
            with _prefix_errors(self.depth_topic):
                self._is_depth_checked = validate_depth(
                    self._robot, frame, self.has_pose, is_unit_assumed
                )
        return frame

    def _compute_pose(self, pair: ImagePair, is_final: bool) -> Pose:
        def lookup_transform(target: str, source: str) -> Pose:
            return self._tree.lookup_transform(target, source, pair.stamp_ns, is_final)

        optical_frame, extrinsics = pair.color.header.frame_id, self._camera.pose
        if extrinsics is None or self._extrinsics is None:
            return lookup_transform(self._base_frame, optical_frame)
        if self._wrist_link:
            parent = self._robot.forward_kinematics(
                self._arm.interpolate_angles(pair.stamp_ns, is_final), self._wrist_link
            )
        else:
            parent = lookup_transform(self._base_frame, extrinsics.parent or self._base_frame)
        return np.asarray(
            parent
            @ self._extrinsics
            @ lookup_transform(extrinsics.child or optical_frame, optical_frame)
        )

    def _get_color_intrinsics(self) -> Intrinsics:
        config, rectified = self._camera.intrinsics, self._camera.rectified
        if config is None:
            return self._read_intrinsics(self.info_topic, self.color_topic, rectified)
        with _prefix_errors(f"The intrinsics file of camera {self.name}"):
            if rectified is None:
                p, d = camera_info.get_projection(config), config.distortion_coefficients.data
                rectified = camera_info.infer_rectification(self.color_topic, p, d)
            return camera_info.from_config(config, rectified)

    def _read_intrinsics(self, topic: str, image_topic: str, rectified: bool | None) -> Intrinsics:
        if (info := self._infos.get(topic)) is None:
            raise DataUnavailableError(f"no CameraInfo has arrived on {topic}")
        with _prefix_errors(topic):
            if rectified is None:
                rectified = camera_info.infer_rectification(image_topic, info.p, info.d)
            return camera_info.from_message(info, rectified)

    def _get_depth_calibration(
        self, pair: ImagePair, is_final: bool
    ) -> tuple[Intrinsics, Pose] | None:
        """The depth sensor's intrinsics and pose in the colour frame. None if it is aligned."""
        if pair.depth is None or self.depth_topic is None:
            return None
        frames = pair.color.header.frame_id, pair.depth.header.frame_id
        topic = self.depth_info_topic
        if frames[0] == frames[1]:
            # Aligned depth has no CameraInfo, or a copy of the colour's.
            depth_info, color_info = self._infos.get(topic), self._infos.get(self.info_topic)
            if depth_info is None and not self._is_published(topic):
                return None
            if (
                depth_info is not None
                and color_info is not None
                and _has_same_intrinsics(depth_info, color_info)
            ):
                rectified_flags = {
                    camera_info.is_rectified(t) for t in (self.color_topic, self.depth_topic)
                }
                # Otherwise only one of the two images is undistorted.
                if (
                    len(rectified_flags) == 1
                    or not color_info.d.any()
                    or self._camera.rectified is not None
                ):
                    return None
        try:
            intrinsics = self._read_intrinsics(topic, self.depth_topic, None)
            return intrinsics, self._tree.lookup_transform(*frames, pair.stamp_ns, is_final)
        except DataUnavailableError as reason:
            raise DataUnavailableError(
                f"{self.depth_topic} (frame {frames[1]}) must be registered to the colour "
                f"(frame {frames[0]}), but {reason}. Or turn on the driver's depth alignment"
            ) from None


def _has_same_intrinsics(a: Any, b: Any) -> bool:
    layouts = [(i.width, i.height, i.binning_x or 1, i.binning_y or 1, i.roi) for i in (a, b)]
    return layouts[0] == layouts[1] and bool(np.abs(a.k - b.k).max() < 0.01)


def _check_resolution(image: Array, intrinsics: Intrinsics) -> None:
    height, width = image.shape[:2]
    if (width, height) != (intrinsics.width, intrinsics.height):
        raise InputError(
            f"the image is {width}×{height}, but its intrinsics are for "
            f"{intrinsics.width}×{intrinsics.height}; use a calibration of this resolution"
        )
