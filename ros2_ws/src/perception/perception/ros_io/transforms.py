"""The TF tree, the same for topics and bags. `tf2_ros` needs a ROS install, which replay lacks."""

from collections.abc import Iterable
from contextlib import suppress
from math import dist
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from perception.geometry import Pose, get_rotation, interpolate_pose, make_pose
from perception.ros_io.errors import ConfigurationError
from perception.ros_io.messages import (
    POSE,
    TF,
    build_message,
    format_names,
    get_stamp_ns,
    make_header,
)
from perception.types import SECOND
from perception.utils.interleaving import InterleavingDetector
from perception.utils.time_buffer import DataUnavailableError, TimeBuffer

MAX_FRAMES = 2000

_MAX_GAP_NS = 2 * SECOND  # after which a link on /tf has expired
_LATCH_WINDOW_NS = SECOND  # static transforms that arrive this close have concurrent publishers
_TOLERANCE = 0.005  # between two `_to_vector` results of one pose: about 5 mm, or 0.5°
_BODY_FROM_OPTICAL = Rotation.from_quat((-0.5, 0.5, -0.5, 0.5)).as_matrix()


def convert_transforms(*transforms: Any) -> Pose:
    """geometry_msgs/Transforms as [N, 4, 4]. Raises ValueError for an invalid pose."""
    parts = [(transform.translation, transform.rotation) for transform in transforms]
    numbers = np.array([(t.x, t.y, t.z, r.x, r.y, r.z, r.w) for t, r in parts])
    if not np.isfinite(numbers).all():
        raise ValueError("it holds NaN or infinity")
    if (np.abs(np.linalg.norm(numbers[:, 3:], axis=1) - 1) > 0.02).any():
        raise ValueError("its quaternion is not of length 1")
    return make_pose(numbers[:, :3], Rotation.from_quat(numbers[:, 3:]))


def make_transform_message(translation: Iterable[float], rotation_xyzw: Iterable[float]) -> Any:
    return build_message(
        "geometry_msgs/msg/Transform",
        build_message("geometry_msgs/msg/Vector3", *translation),
        build_message("geometry_msgs/msg/Quaternion", *rotation_xyzw),
    )


def make_pose_message(stamp: Any, pose: Pose) -> Any:
    point = build_message("geometry_msgs/msg/Point", *pose[:3, 3].tolist())
    orientation = build_message(
        "geometry_msgs/msg/Quaternion", *get_rotation(pose).as_quat().tolist()
    )
    return build_message(POSE, stamp, build_message("geometry_msgs/msg/Pose", point, orientation))


def read_pose(message: Any) -> Pose:
    """Convert a PoseStamped. Raises ValueError if it is not a valid pose."""
    t, r = message.pose.position, message.pose.orientation
    return np.asarray(
        convert_transforms(make_transform_message((t.x, t.y, t.z), (r.x, r.y, r.z, r.w)))[0]
    )


def make_tf_message(stamp_ns: int, links: Iterable[tuple[str, str, Pose]]) -> Any:
    """Each link is a parent, a child and the child's pose in the parent."""
    stamped = [
        build_message(
            "geometry_msgs/msg/TransformStamped",
            make_header(stamp_ns, parent),
            child,
            make_transform_message(pose[:3, 3], get_rotation(pose).as_quat()),
        )
        for parent, child, pose in links
    ]
    return build_message(TF, stamped)


def _to_vector(transform: Any) -> list[float]:
    """The translation, and products of the quaternion that do not depend on its sign."""
    t, r = transform.translation, transform.rotation
    q = r.x, r.y, r.z, r.w
    return [t.x, t.y, t.z, *(q[i] * q[j] for i in range(4) for j in range(i, 4))]


def _are_different(first: Any, second: Any) -> bool:
    return dist(_to_vector(first), _to_vector(second)) > _TOLERANCE


class _Link:
    """The transforms from one parent to one child, kept as messages until a lookup needs them."""

    def __init__(self, child: str) -> None:
        self.static: Any = None
        self.dynamic: TimeBuffer[Any] = TimeBuffer(f"transform of {child}", _MAX_GAP_NS)
        self.last_received_ns = 0
        self.has_two_sources = False
        self._detector: InterleavingDetector | None = None  # only once the link is in use

    def add_transform(self, link: Any, is_static: bool, received_ns: int) -> None:
        if is_static:
            is_concurrent = abs(received_ns - self.last_received_ns) < _LATCH_WINDOW_NS
            self.has_two_sources = is_concurrent and (
                self.has_two_sources
                or bool(self.static and _are_different(self.static, link.transform))
            )
            if self.dynamic:
                self.has_two_sources |= _are_different(
                    self.dynamic.get_latest(2**63)[1], link.transform
                )
            self.static = link.transform
        else:
            self.dynamic.add_sample(get_stamp_ns(link), link.transform)
            if self.static:
                self.has_two_sources = _are_different(self.static, link.transform)
            elif self._detector:
                value = _to_vector(link.transform)
                self.has_two_sources = self._detector.add_sample(
                    get_stamp_ns(link), value, _TOLERANCE
                )
        self.last_received_ns = received_ns

    def compute_pose(self, stamp_ns: int, is_final: bool) -> Pose:
        if self.static:
            return np.asarray(convert_transforms(self.static)[0])
        self._detector = self._detector or InterleavingDetector(max_speed=0.5)
        before, after, fraction = self.dynamic.find_neighbors(stamp_ns, is_final)
        start, end = convert_transforms(before, after)
        return interpolate_pose(start, end, fraction)


class TransformTree:
    def __init__(self) -> None:
        self._links: dict[str, dict[str, _Link]] = {}  # by child, then by parent
        self._link_count = 0

    def add_message(self, message: Any, static: bool, received_ns: int = 0) -> None:
        for stamped in message.transforms:
            child, parent = stamped.child_frame_id.lstrip("/"), stamped.header.frame_id.lstrip("/")
            if parent not in self._links.get(child, ()):
                if self._link_count >= MAX_FRAMES:
                    raise ConfigurationError(f"TF has more than the limit of {MAX_FRAMES} frames.")
                self._links.setdefault(child, {})[parent] = _Link(child)
                self._link_count += 1
            links = self._links[child]
            links[parent].add_transform(stamped, static, received_ns)
            for other, link in list(links.items()) if len(links) > 1 else ():
                if not link.static and received_ns - link.last_received_ns > _MAX_GAP_NS:
                    del links[other]
                    self._link_count -= 1

    def clear_dynamic_transforms(self) -> None:
        for links in self._links.values():
            for link in links.values():
                link.dynamic.clear()

    def lookup_transform(
        self, target: str, source: str, stamp_ns: int, is_final: bool = False
    ) -> Pose:
        """`target_from_source` at a stamp.

        Raises DataUnavailableError while a link is missing or stale, and ConfigurationError if two
        publishers define a frame on the path.
        """
        source_chain, target_chain = self._list_ancestors(source), self._list_ancestors(target)
        if source_chain[-1] != target_chain[-1]:
            for root in (source_chain[-1], target_chain[-1]):
                if len(parents := self._links.get(root, {})) > 1:
                    first, second, *_ = parents
                    raise ConfigurationError(
                        f"The TF frame {root} has two parents, {first} and {second}. Stop one "
                        "publisher (for a ZED, set publish_tf:=false), or attach the calibration "
                        "to the root of the camera's frames, or give its `pose` in the rig."
                    )
            frames = {*self._links, *(x for parents in self._links.values() for x in parents)}
            raise DataUnavailableError(
                f"TF has no link from {target} to {source or 'an image without a frame_id'} "
                f"(its frames: {format_names(sorted(frames))}); publish it, or give the camera's "
                "`pose` in the rig"
            )
        pose, common = np.eye(4), set(source_chain) & set(target_chain)
        for frame in (frame for frame in source_chain if frame not in common):
            pose = self._get_pose_in_parent(frame, stamp_ns, is_final) @ pose
        for frame in reversed([frame for frame in target_chain if frame not in common]):
            pose = np.linalg.inv(self._get_pose_in_parent(frame, stamp_ns, is_final)) @ pose
        return pose

    def list_connected_frames(self, frame: str) -> set[str]:
        """Through any link, whether or not its child has a second parent."""
        neighbors: dict[str, list[str]] = {}
        for child, parents in self._links.items():
            for parent in parents:
                neighbors.setdefault(child, []).append(parent)
                neighbors.setdefault(parent, []).append(child)
        connected, pending = set(), [frame.lstrip("/")]
        while pending:
            connected.add(current := pending.pop())
            pending += neighbors.pop(current, [])
        return connected

    def find_optical_child(self, frame: str) -> str | None:
        """A descendant whose static pose in `frame` turns body axes into optical axes."""
        for child in self._links:
            if frame.lstrip("/") in self._list_ancestors(child)[1:3]:
                with suppress(DataUnavailableError, ConfigurationError):
                    rotation = self.lookup_transform(frame, child, 0)[:3, :3]
                    if np.abs(rotation - _BODY_FROM_OPTICAL).max() < 0.05:
                        return child
        return None

    def _list_ancestors(self, frame: str) -> list[str]:
        """Up to the root, or to the first frame that has several parents."""
        chain = {(frame := frame.lstrip("/")): None}
        while len(parents := self._links.get(frame, {})) == 1:
            if (frame := next(iter(parents))) in chain:
                break
            chain[frame] = None
        return list(chain)

    def _get_pose_in_parent(self, frame: str, stamp_ns: int, is_final: bool) -> Pose:
        ((parent, link),) = self._links[frame].items()
        if link.has_two_sources:
            raise ConfigurationError(
                f"Two publishers give the TF frame {frame} different poses in its parent {parent}. "
                "Stop one, or give the camera's `pose` in the rig."
            )
        try:
            return link.compute_pose(stamp_ns, is_final)
        except ValueError as error:
            raise DataUnavailableError(
                f"the transform of {frame} is not a valid pose: {error}"
            ) from error
