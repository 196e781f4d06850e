"""The `viewer` node: forwards the live view's topics to a Rerun window or file."""

import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from perception.control.markers import MARKER_ARRAY
from perception.evaluation.rerun_logger import RerunLogger
from perception.evaluation.rerun_viewer import start_viewer
from perception.nodes import topics, view_topics
from perception.nodes.base import OK, WARN, BaseNode, NodeStatus
from perception.nodes.options import RERUN_WINDOW
from perception.nodes.transport import create_raw_subscription, create_steady_timer
from perception.ros_io.messages import IMAGE, Message
from perception.ros_io.point_clouds import POINT_CLOUD


class ViewerNode(BaseNode):
    def load(self) -> None:
        target = self.options.rerun
        assert target is not None
        self._process: subprocess.Popen[bytes] | None = None
        if target == RERUN_WINDOW:
            self._process, url = start_viewer()
            self._rerun = RerunLogger(url)
        else:
            Path(target).touch(
                exist_ok=False
            )  # reports an unwritable directory now, and not at exit
            self._rerun = RerunLogger(Path(target))
        self._inputs = [
            create_raw_subscription(
                self, self.rig.resolve_topic(topic), type_name, partial(self._forward, log), 1
            )
            for topic, type_name, log in (
                (view_topics.IMAGE, IMAGE, self._rerun.log_image),
                (view_topics.POINTS, POINT_CLOUD, self._rerun.log_points),
                (view_topics.PLAN_MARKERS, MARKER_ARRAY, self._rerun.log_markers),
                (topics.SAFETY_MARKERS, MARKER_ARRAY, self._rerun.log_markers),
            )
        ]
        create_steady_timer(self, 0.5, self._check_window)

    def get_status(self) -> NodeStatus:
        if not self._inputs:
            return NodeStatus(WARN, "the Rerun window has closed", {})
        return NodeStatus(OK, f"logging to Rerun: {self.options.rerun}", {})

    def destroy_node(self) -> None:
        if hasattr(self, "_rerun"):
            self._rerun.close()
            if self._process:
                self._process.terminate()
                self._process.wait()
        super().destroy_node()

    def _forward(self, log: Callable[[Any], None], message: Message) -> None:
        if self.is_active:
            self._rerun.set_stamp(message.received_ns)
            log(message.decode())

    def _check_window(self) -> None:
        """The stack keeps running without the window, and stops building the view."""
        while self._inputs and self._process and self._process.poll() is not None:
            self.destroy_subscription(self._inputs.pop())
