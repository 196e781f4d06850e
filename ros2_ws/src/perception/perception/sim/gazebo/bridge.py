"""The bridge to gz-transport: a script for Gazebo's own Python, which has the bindings.

Each input line requests a number of steps at given joint velocities. Each output line has the
resulting state, and is followed by the bytes of any requested frames.
"""

import importlib
import json
import sys
import threading
from functools import partial
from typing import Any

_TIMEOUT = 60.0  # seconds; the first frame compiles the shaders


def _import_gz(module: str, harmonic_version: str) -> Any:
    """Import a gz module. Before Jetty, each package had its version in its name."""
    package, _, rest = module.partition(".")
    try:
        return importlib.import_module(f"gz.{module}")
    except ModuleNotFoundError:
        return importlib.import_module(
            ".".join(filter(None, ["gz", package + harmonic_version, rest]))
        )


class _TransportBridge:
    def __init__(self, world: str, joints: list[str], cameras: int) -> None:
        self._world, self._node = world, _import_gz("transport", "13").Node()
        self._types = {
            name: getattr(_import_gz(f"msgs.{file}_pb2", "10"), name)
            for file, name in [
                ("boolean", "Boolean"),
                ("double", "Double"),
                ("image", "Image"),
                ("model", "Model"),
                ("pose_v", "Pose_V"),
                ("world_control", "WorldControl"),
            ]
        }
        self._latest: dict[str, Any] = {}
        self._changed = threading.Condition()
        self._image_topics = [
            f"/camera{n}/{x}" for n in range(cameras) for x in ("image", "depth_image")
        ]
        self._pose_topic = f"/world/{world}/dynamic_pose/info"
        topic_types = {
            "/joints": "Model",
            self._pose_topic: "Pose_V",
            **dict.fromkeys(self._image_topics, "Image"),
        }
        for topic, type_name in topic_types.items():
            self._node.subscribe(self._types[type_name], topic, partial(self._on_message, topic))
        self._velocity_publishers = [
            self._node.advertise(f"/speed/{j}", self._types["Double"]) for j in joints
        ]
        self._joints, self._now_ns = joints, 0

    def step(self, speeds: list[float], steps: int, step_ns: int, frames: bool) -> bytes:
        self._wait_until(
            lambda: all(publisher.has_connections() for publisher in self._velocity_publishers)
        )
        for publisher, speed in zip(self._velocity_publishers, speeds, strict=True):
            publisher.publish(self._types["Double"](data=speed))
        control, response_type = self._types["WorldControl"], self._types["Boolean"]
        service = f"/world/{self._world}/control"
        self._wait_until(lambda: self._now_ns > 0 or service in self._node.service_list())
        # The call holds the GIL, which its own response needs, so do not wait for the response.
        self._node.request(
            service, control(pause=True, multi_step=steps), control, response_type, 1
        )
        self._now_ns += steps * step_ns
        topics = ["/joints", *self._image_topics * frames]
        self._wait_until(lambda: all(self._get_stamp_ns(topic) >= self._now_ns for topic in topics))

        axes = {joint.name: joint.axis1 for joint in self._latest["/joints"].joint}
        poses = getattr(self._latest.get(self._pose_topic), "pose", [])
        images = [self._latest[topic].data for topic in topics[1:]]
        state = {
            "joints": [(axes[name].position, axes[name].velocity) for name in self._joints],
            "poses": {
                p.name: _get_components(p.position, "xyz") + _get_components(p.orientation, "wxyz")
                for p in poses
            },
            "sizes": [len(image) for image in images],
        }
        return b"".join([json.dumps(state).encode(), b"\n", *images])

    def _on_message(self, topic: str, message: Any) -> None:
        with self._changed:
            self._latest[topic] = message
            self._changed.notify()

    def _get_stamp_ns(self, topic: str) -> int:
        stamp = self._latest[topic].header.stamp if topic in self._latest else None
        return int(stamp.sec * 10**9 + stamp.nsec) if stamp else -1

    def _wait_until(self, predicate: Any) -> None:
        with self._changed:
            if not any(
                self._changed.wait_for(predicate, 0.05) for _ in range(int(_TIMEOUT / 0.05))
            ):
                sys.exit(f"No response from Gazebo within {_TIMEOUT:.0f} s.")


def _get_components(vector: Any, axes: str) -> list[float]:
    return [getattr(vector, axis) for axis in axes]


if __name__ == "__main__":
    bridge = _TransportBridge(**json.loads(sys.argv[1]))
    for line in sys.stdin:
        sys.stdout.buffer.write(bridge.step(**json.loads(line)))
        sys.stdout.buffer.flush()
