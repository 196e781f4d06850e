"""A node that wraps one stage of the pipeline from cameras to actions."""

import time
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, ClassVar

from perception.config.rig import Rig
from perception.engines.runtime import choose_runtime
from perception.nodes import serialization
from perception.nodes.base import OK, BaseNode, NodeStatus
from perception.nodes.graph import LaunchOptions
from perception.nodes.transport import create_raw_subscription
from perception.nodes.worker import WorkerThread
from perception.policies.config import ModelConfig
from perception.ros_io.messages import serialize_message
from perception.utils.timing import LatencyStatistics
from perception.vision.encoder import compute_sample_features, compute_sample_tokens
from perception.vision.tokens import Tokens


class StageNode(BaseNode):
    """Within a process a stage calls the next, and arrays pass by reference."""

    input_type: ClassVar[type]

    def __init__(self, name: str, rig: Rig, options: LaunchOptions) -> None:
        super().__init__(name, rig, options)
        self.runtime = choose_runtime(options.engine)
        self.camera_count = len(rig.cameras)
        self.worker: WorkerThread | None = (
            None  # of the first stage in a process, and of a slow one
        )
        self.forward_result: Callable[[Any], None] = lambda result: None
        self._timing = LatencyStatistics()
        self._last_count = (time.monotonic(), 0)

    @cached_property
    def config(self) -> ModelConfig:
        config = self.options.load_config()
        assert config is not None, "a policy server has no model"
        return config

    def step(self, item: Any) -> Any:
        raise NotImplementedError

    def run(self, item: Any) -> None:
        if self.is_active:
            with self._timing.measure_latency():
                result = self.step(item)
            self.forward_result(result)

    def create_worker(self) -> WorkerThread | None:
        """A slow stage runs in parallel with earlier ones, and may then skip frames."""
        return None

    def make_sample_inputs(self) -> Iterable[Any]:
        """For the warm-up of a process that starts with this stage."""
        make_samples = (
            compute_sample_tokens if self.input_type is Tokens else compute_sample_features
        )  # a superset of PreprocessedObservation
        return make_samples(self.config.encoder, self.config.memory, self.camera_count)

    def start_worker(self, stages: list["StageNode"]) -> None:
        """Run as the first of this process's `stages`, with input from another process."""

        def deserialize_input(message: Any) -> Any:
            return serialization.from_message(message, self.input_type, self.runtime.device)

        samples = map(serialization.to_message, self.make_sample_inputs())
        self.worker = WorkerThread(
            lambda message: self.run(deserialize_input(message.decode())),
            lambda: warm_up_stages(stages, map(deserialize_input, samples)),
        )
        topic = self.rig.resolve_topic(_get_input_topic(self.role))
        create_raw_subscription(self, topic, serialization.BYTES, self.worker.put, 2)

    def connect_output(self, stage: str) -> None:
        """Pass results to the next stage, in another process."""
        publisher = self.create_topic_publisher(_get_input_topic(stage), serialization.BYTES, 2)
        self.forward_result = lambda result: publisher.publish(
            serialize_message(serialization.to_message(result))
        )

    def get_status(self) -> NodeStatus:
        last_time, last_count = self._last_count
        self._last_count = now, count = time.monotonic(), self._timing.count
        values = {"frames": count, "rate_hz": round((count - last_count) / (now - last_time), 1)}
        values |= {"skipped": self.worker.skipped_count} if self.worker else {}
        return NodeStatus(OK, "running", values | self._timing.compute_percentiles())


def warm_up_stages(stages: list[StageNode], samples: Iterable[Any]) -> None:
    """On a GPU, a cold stage takes as long as ten frames."""
    for item in samples:
        for stage in stages:
            item = stage.step(item)


def _get_input_topic(stage: str) -> str:
    return f"perception/{stage}/_input"  # the underscore hides it from `ros2 topic list`
