"""Synchronises a rig's messages, in any order, into observations, for live topics and bags."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median_low
from typing import Any

from perception.config.rig import Rig, SensorsConfig, strip_transport
from perception.errors import InputError
from perception.geometry import Array
from perception.ros_io.errors import ConfigurationError
from perception.ros_io.messages import CAMERA_INFO, JOINT_STATE, TF, Message, get_stamp_ns
from perception.ros_io.transforms import TransformTree
from perception.sensors.approximate_time import ImagePair
from perception.sensors.arm_state import ArmStateBuffer
from perception.sensors.camera import CameraInput
from perception.sensors.clock import ArmClock, StampMonitor
from perception.sensors.joints import JointReader
from perception.types import SECOND, Frame, Observation
from perception.utils.time_buffer import DataUnavailableError

_POSE_TIMEOUT_NS = SECOND  # how long a frame waits for its pose
_CLOCK_RESET_THRESHOLD_NS = SECOND // 2  # a larger backward jump is a clock reset
_MAX_CAMERA_SKEW_NS = SECOND // 5  # between the cameras of one observation


@dataclass
class _CameraQueue:
    camera: CameraInput
    pending: deque[ImagePair] = field(default_factory=deque)
    ready: deque[Frame] = field(default_factory=deque)
    frame_count: int = 0
    dropped_count: int = 0
    missed_count: int = 0
    frame_id: str | None = None  # of the colour images
    stamps_ns: deque[int] = field(default_factory=lambda: deque(maxlen=16))

    def record_frame(self, stamp_ns: int) -> None:
        """Count a valid frame. Missed frames are inferred from gaps between the stamps."""
        if len(self.stamps_ns) > 2:
            period = median_low(b - a for a, b in pairwise(self.stamps_ns))
            self.missed_count += max(round((stamp_ns - self.stamps_ns[-1]) / period) - 1, 0)
        self.stamps_ns.append(stamp_ns)
        self.frame_count += 1


class ObservationSynchronizer:
    """Call `add_message` with each message, then `poll_observation` until it returns None.

    Both raise InputError for an invalid message, and remain usable afterwards.
    """

    def __init__(
        self,
        sensors: SensorsConfig,
        is_published: Callable[[str], bool] = lambda topic: False,
        on_frame: Callable[[str, int], None] = lambda camera, stamp_ns: None,
        on_joints: Callable[[int, Array | None, float | None], None] = lambda *sample: None,
    ) -> None:
        """
        Args:
            is_published: Whether an optional topic exists, and so is worth waiting for.
            on_frame: Receives the camera name and stamp of each valid frame.
            on_joints: Receives each stamp with the arm's angles and the gripper's width, or None.
        """
        self._tree, self._arm = (
            TransformTree(),
            ArmStateBuffer(sensors.tool.pose, sensors.robot_model),
        )
        self._on_frame, self._on_joints = on_frame, on_joints
        self.joint_reader = JointReader(sensors)
        self.cameras = [
            CameraInput(name, sensors, self._tree, self._arm, is_published)
            for name in sensors.cameras
        ]
        self._queues = [_CameraQueue(camera) for camera in self.cameras]
        joint_topics = [sensors.resolve_topic(topic) for topic in sensors.joint_states]
        images = [t for c in self.cameras for t in (c.color_topic, c.depth_topic) if t]
        self.required_topics = [*images, *joint_topics]  # the topics that must keep publishing
        self.topics = dict.fromkeys(joint_topics, JOINT_STATE)
        # A rig on simulated time must not subscribe to the real robot's transforms.
        is_isolated = isinstance(sensors, Rig) and sensors.clock == "simulated"
        for name in ("tf", "tf_static"):
            self.topics |= {sensors.resolve_topic(name): TF} | (
                {} if is_isolated else {f"/{name}": TF}
            )
        for camera in self.cameras:
            self.topics |= camera.topics
        self._newest_ns: dict[str, int] = {}
        self._arm_clock = ArmClock()
        self.stamp_monitor = StampMonitor(joint_topics)
        self._received_topics: set[str] = set()
        self._stall_reason = ""
        self.clock_reset_count = 0
        self.has_gripper_state = False  # without it, the gripper is assumed open

    def add_message(self, message: Message) -> None:
        content = message.decode()
        self._received_topics.add(message.topic)
        if message.type == TF:
            self._tree.add_message(
                content, message.topic.endswith("/tf_static"), message.received_ns
            )
        elif message.type == CAMERA_INFO:
            for camera in self.cameras:
                camera.add_info(message.topic, content)
        elif message.type == JOINT_STATE:
            self._add_joint_state(message, content)
        else:
            self._add_image(message, content)

    def poll_observation(self, is_final: bool = False) -> Observation | None:
        """The oldest complete observation. `is_final` means that no more messages will arrive."""
        try:
            for queue in self._queues:
                self._build_frames(queue, is_final)
            observation = self._assemble_observation(is_final)
        except DataUnavailableError as reason:
            self._stall_reason = str(reason)
            return None
        if observation:
            self._stall_reason = ""
        return observation

    def describe_stall(self) -> str:
        """The reason why no observation is available."""
        if missing_topics := [
            topic for topic in self.required_topics if topic not in self._received_topics
        ]:
            return f"no message has arrived on {', '.join(missing_topics)}"
        if reason := self.joint_reader.describe_missing_arm():
            return reason
        for queue in self._queues:
            if (
                not (self._stall_reason or queue.frame_count)
                and queue.camera.synchronizer.unpaired_count
            ):
                return (
                    f"camera {queue.camera.name}: colour and depth never have matching stamps; "
                    "turn on the driver's frame sync, or raise `max_skew` in the rig"
                )
        return self._stall_reason or "a camera or the arm has stopped publishing"

    def get_statistics(self) -> dict[str, dict[str, float]]:
        """Per camera: valid frames, frames missed between them, images that arrived but were
        dropped, and the largest colour-depth skew."""
        return {
            queue.camera.name: {
                "frames": queue.frame_count,
                "missed": queue.missed_count,
                "dropped": queue.dropped_count + queue.camera.synchronizer.unpaired_count,
                "max_skew_ms": queue.camera.synchronizer.skew_ns / 1e6,
            }
            for queue in self._queues
        }

    def _add_joint_state(self, message: Message, state: Any) -> None:
        q, width = self.joint_reader.read_state(message.topic, state)
        if q is not None:  # the arm is the time reference: other devices share its topic
            self._track_stamp(message.topic, get_stamp_ns(state))
            self._arm_clock.add_stamp(get_stamp_ns(state), message.received_ns)
        if q is not None or width is not None:
            stamp_ns = get_stamp_ns(state)
            self.stamp_monitor.add_stamp(message.topic, stamp_ns, message.received_ns)
            self._arm.add_sample(stamp_ns, q, width)
            self._on_joints(stamp_ns, q, width)
            self.has_gripper_state |= width is not None

    def _add_image(self, message: Message, image: Any) -> None:
        """An image may arrive in another transport than the rig names."""
        topic = message.topic if message.topic in self.topics else strip_transport(message.topic)
        stamp_ns = get_stamp_ns(image)
        queue = next(q for q in self._queues if topic in q.camera.topics)
        camera = queue.camera
        self.stamp_monitor.add_stamp(topic, stamp_ns, message.received_ns)
        if topic == camera.color_topic and image.header.frame_id != queue.frame_id:
            self._set_frame_id(queue, image.header.frame_id)
        # A future stamp must not become the newest, or the next would look like a clock reset.
        is_early = self._arm_clock.compute_clock_offset(stamp_ns, message.received_ns) > 0
        is_new = not is_early and self._track_stamp(topic, stamp_ns)
        if lead := self._arm_clock.compute_clock_offset(stamp_ns, message.received_ns):
            queue.dropped_count += 1
            raise InputError(
                f"Clock fault: camera {camera.name} stamps {topic} {abs(lead):.1f} s "
                f"{'ahead of' if lead > 0 else 'behind'} the arm's clock. Make its driver "
                "use system time, and synchronise the machines with chrony or PTP."
            )
        if not is_new:
            queue.dropped_count += 1
        elif pair := camera.synchronizer.add_image(image, is_depth=topic == camera.depth_topic):
            queue.pending.append(pair)
            for backlog in (queue.pending, queue.ready):
                while backlog and pair.stamp_ns - backlog[0].stamp_ns > _POSE_TIMEOUT_NS:
                    backlog.popleft()
                    queue.dropped_count += 1

    def _set_frame_id(self, queue: _CameraQueue, frame_id: str) -> None:
        """Two streams may share a frame only if they are one sensor's, with one CameraInfo."""
        camera = queue.camera
        for other in self._queues:
            if (
                other.frame_id is not None
                and other.frame_id.lstrip("/") == frame_id.lstrip("/")
                and other.camera.info_topic != camera.info_topic
                and other.camera.uses_tf_pose
                and camera.uses_tf_pose
            ):
                raise ConfigurationError(
                    f"Cameras {other.camera.name} and {camera.name} share the frame_id {frame_id}, "
                    "so TF cannot give both their poses. Give each driver its own camera name or "
                    "frame prefix, or each camera its `pose` in the rig."
                )
        queue.frame_id = frame_id

    def _track_stamp(self, topic: str, stamp_ns: int) -> bool:
        """Reset if time has jumped back. Returns whether `stamp_ns` is the topic's newest."""
        step = stamp_ns - self._newest_ns.get(topic, stamp_ns - 1)
        if step < -_CLOCK_RESET_THRESHOLD_NS:
            self.clock_reset_count += 1
            self._newest_ns.clear()
            self._arm_clock = ArmClock()
            self._arm.clear()
            self._tree.clear_dynamic_transforms()
            for queue in self._queues:
                queue.camera.synchronizer.clear()
                queue.pending.clear()
                queue.ready.clear()
                queue.stamps_ns.clear()
        elif step <= 0:
            return False
        self._newest_ns[topic] = stamp_ns
        return True

    def _build_frames(self, queue: _CameraQueue, is_final: bool) -> None:
        while queue.pending:
            pair = queue.pending.popleft()
            try:
                self._arm.interpolate_angles(pair.stamp_ns, is_final)
                frame = queue.camera.build_frame(pair, is_final)
            except DataUnavailableError as reason:
                self._stall_reason = str(reason)
                if reason.is_permanent or is_final:
                    queue.dropped_count += 1
                    continue
                queue.pending.appendleft(pair)
                return
            except InputError:
                queue.dropped_count += 1
                raise
            queue.ready.append(frame)
            queue.record_frame(frame.stamp_ns)
            self._on_frame(queue.camera.name, frame.stamp_ns)

    def _assemble_observation(self, is_final: bool) -> Observation | None:
        """The slowest camera sets the rate; the others give their newest frame up to its stamp."""
        while all(queue.ready for queue in self._queues):
            stamp_ns = max(queue.ready[0].stamp_ns for queue in self._queues)
            for queue in self._queues:
                while len(queue.ready) > 1 and queue.ready[1].stamp_ns <= stamp_ns:
                    queue.ready.popleft()
            oldest = min(self._queues, key=lambda queue: queue.ready[0].stamp_ns)
            if stamp_ns - oldest.ready[0].stamp_ns > _MAX_CAMERA_SKEW_NS:
                oldest.ready.popleft()
                continue
            frames = tuple(queue.ready.popleft() for queue in self._queues)
            hand = self._arm.compute_end_effector_state(
                stamp_ns, self._arm.interpolate_angles(stamp_ns, is_final)
            )
            return Observation(stamp_ns, frames, hand)
        return None
