"""The `forget` service, which starts a new episode."""

from collections.abc import Callable

from std_srvs.srv import SetBool

from perception.nodes import topics
from perception.nodes.base import BaseNode


def create_forget_service(node: BaseNode, reset: Callable[[], None]) -> None:
    """The arm is disabled before `reset`: a policy that had finished would start again."""
    enable_client = node.create_client(SetBool, node.rig.resolve_topic(topics.ENABLE))

    def disable_and_reset() -> str:
        if enable_client.service_is_ready():
            disabled = enable_client.call_async(SetBool.Request(data=False))
            disabled.add_done_callback(lambda _: reset())
        else:
            reset()
        return "Enable the arm again when the scene is ready."

    node.create_trigger_service(topics.FORGET, disable_and_reset)
