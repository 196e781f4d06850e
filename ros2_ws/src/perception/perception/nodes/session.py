"""A process's ROS 2 context: its DDS profile, its executor and a clean shutdown."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import rclpy
from rclpy.node import Node
from rclpy.signals import SignalHandlerOptions

from perception.config.rig import Rig
from perception.errors import PerceptionError
from perception.nodes.compatibility import check_ros_installation
from perception.nodes.dds import check_rmw, get_dds_environment
from perception.nodes.shared_memory import remove_abandoned_files
from perception.utils.signals import DeferredSignals

N = TypeVar("N", bound=Node)


class RosSession:
    def __init__(self, interrupts: DeferredSignals) -> None:
        # Imported after `check_ros_installation`, since older releases lack it.
        from rclpy.experimental import EventsExecutor

        # The default executor spends longer listing its entities than our callbacks take.
        self.executor = EventsExecutor()
        self.nodes: list[Node] = []
        self.checks: list[Callable[[], None]] = [
            interrupts.raise_if_interrupted
        ]  # each may raise, to end a wait

    def add_node(self, node: N) -> N:
        self.nodes.append(node)
        self.executor.add_node(node)
        return node

    def run_checks(self) -> None:
        for check in self.checks:
            check()

    def spin_until(self, condition: Callable[[], object], timeout: float = float("inf")) -> bool:
        """Returns whether `condition` became true within `timeout` seconds."""
        deadline = time.monotonic() + timeout
        while not condition():
            if time.monotonic() > deadline:
                return False
            self.run_checks()
            self.executor.spin_once(0.05)
        return True

    def call_service(self, client: Any, request: Any, timeout: float = 10) -> Any:
        if self.spin_until(client.service_is_ready, timeout):
            future = client.call_async(request)
            if self.spin_until(future.done, timeout):
                return future.result()
        raise PerceptionError(f"{client.srv_name} does not answer.")


@contextmanager
def open_ros_session(rig: Rig, ros_argv: list[str] | None = None) -> Iterator[RosSession]:
    """`ros_argv` defaults to the process's command line."""
    check_ros_installation()
    os.environ.update(get_dds_environment(rig))
    # With RMW_IMPLEMENTATION unset, ROS 2 loads another RMW if Fast DDS is not installed.
    check_rmw(rig.network, rclpy.get_rmw_implementation_identifier())
    with DeferredSignals() as interrupts:
        try:
            rclpy.init(args=ros_argv, signal_handler_options=SignalHandlerOptions.NO)
        except RuntimeError as error:  # such as an invalid or unknown ROS argument
            raise PerceptionError(f"ROS 2 cannot start: {error}") from error
        session = RosSession(interrupts)
        try:
            yield session
        finally:
            session.executor.shutdown()
            for node in session.nodes:  # this is what frees Fast DDS's shared-memory files
                node.destroy_node()
            rclpy.shutdown()
            remove_abandoned_files()
