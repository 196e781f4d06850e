"""The `camera` node: sensor topics to prepared observations."""

import time
from collections.abc import Iterable

from perception.calibration.monitor import CameraPoseMonitor
from perception.control.conversions import build_obstacle_message
from perception.control.obstacle_map import ObstacleMap
from perception.nodes import topics
from perception.nodes.base import ERROR, OK, NodeStatus
from perception.nodes.live_view import LiveView
from perception.nodes.sensors import SensorSubscriber
from perception.nodes.stage import StageNode, warm_up_stages
from perception.nodes.transport import LATCHED, create_raw_subscription
from perception.nodes.worker import WorkerThread
from perception.ros_io.messages import (
    BOOL,
    HEADER,
    KEY_VALUE,
    Message,
    build_message,
    make_header,
    serialize_message,
)
from perception.ros_io.point_clouds import POINT_CLOUD
from perception.sensors.frozen_frames import FrozenFrameMonitor
from perception.types import Observation
from perception.utils.timing import RateLimiter
from perception.vision.preprocessing import ImagePreprocessor
from perception.vision.samples import load_sample_observations
from perception.vision.tokens import PreprocessedObservation

_OBSTACLE_PERIOD = 1 / 15  # seconds between updates of the obstacle map
_DISCOVERY_TIMEOUT = 2.0  # seconds for DDS discovery, in which missing messages are no fault


class CameraNode(StageNode):
    def load(self) -> None:
        self._preprocessor = (
            None
            if self.options.policy_server
            else ImagePreprocessor(self.config.encoder, self.camera_count, self.runtime.device)
        )
        self._health_publisher = self.create_topic_publisher(topics.CAMERA_HEALTH, HEADER, 10)
        self._fault_publisher = self.create_topic_publisher(topics.CAMERA_FAULT, KEY_VALUE, 10)
        self._obstacle_publisher = self.create_topic_publisher(topics.OBSTACLES, POINT_CLOUD, 2)
        rig = self.rig
        self._obstacle_map = ObstacleMap(rig) if rig.stop_for_obstacles and rig.has_depth else None
        self._obstacle_rate_limiter = RateLimiter(min(_OBSTACLE_PERIOD, rig.timeout / 3))
        self._is_arm_enabled = False
        create_raw_subscription(
            self, rig.resolve_topic(topics.ENABLED), BOOL, self._on_enabled, LATCHED
        )
        self._pose_monitor = CameraPoseMonitor(rig)
        self._freeze_monitors = {name: FrozenFrameMonitor() for name in rig.cameras}
        self._live_view = LiveView(self)

    def destroy_node(self) -> None:
        if hasattr(self, "_live_view"):
            self._live_view.close()
        super().destroy_node()

    def make_sample_inputs(self) -> Iterable[Observation]:
        return load_sample_observations(self.camera_count) if self._preprocessor else ()

    def start_worker(self, stages: list[StageNode]) -> None:
        self.worker = WorkerThread(
            self.run, lambda: warm_up_stages(stages, self.make_sample_inputs())
        )
        self._sensors = SensorSubscriber(self, self.rig, self.worker.put, self._on_frame)
        self._start_time = time.monotonic()

    def step(self, observation: Observation) -> PreprocessedObservation | Observation:
        return self._preprocessor(observation) if self._preprocessor else observation

    def run(self, observation: Observation) -> None:
        super().run(observation)
        # Last, so that no action waits for this.
        if (
            self._obstacle_map
            and self.is_active
            and self._obstacle_rate_limiter.is_due(observation.stamp_ns)
        ):
            obstacles = self._obstacle_map.update(observation, self._is_arm_enabled)
            self._obstacle_publisher.publish(
                serialize_message(build_obstacle_message(obstacles, self.rig.base_frame))
            )
        for monitor, frame in zip(self._freeze_monitors.values(), observation.frames, strict=True):
            monitor.add_frame(frame)
        self._pose_monitor.update(observation)
        self._live_view.add_observation(observation)

    def get_status(self) -> NodeStatus:
        level, message, values = super().get_status()
        cameras = self._sensors.synchronizer.get_statistics()
        counts = {f"{name} {key}": x for name, stats in cameras.items() for key, x in stats.items()}
        for name in self.rig.cameras:
            counts[f"{name} shift_mm"] = round(1000 * self._pose_monitor.get_shift(name), 1)
            if fault := self._find_camera_fault(name):
                level, message = ERROR, f"camera {name}: {fault}"
        if sensor_fault := self._sensors.find_fault():
            is_early = time.monotonic() < self._start_time + _DISCOVERY_TIMEOUT
            level, message = (OK, "waiting for the sensors") if is_early else (ERROR, sensor_fault)
        return NodeStatus(level, message, {**values, **counts})

    def _find_camera_fault(self, camera: str) -> str | None:
        return self._freeze_monitors[camera].fault or self._pose_monitor.get_fault(camera)

    def _on_enabled(self, message: Message) -> None:
        self._is_arm_enabled = message.decode().data

    def _on_frame(self, camera: str, stamp_ns: int) -> None:
        if fault := self._find_camera_fault(camera):
            self._fault_publisher.publish(
                serialize_message(build_message(KEY_VALUE, camera, fault))
            )
        elif self.is_active:
            self._health_publisher.publish(serialize_message(make_header(stamp_ns, camera)))
