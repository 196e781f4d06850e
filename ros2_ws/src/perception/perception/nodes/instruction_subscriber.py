"""Passes the instruction topic to a policy."""

import time

from perception.errors import InputError
from perception.nodes.base import BaseNode
from perception.nodes.transport import QosMatchingSubscriber
from perception.policies.instruction_input import InstructionInput
from perception.policies.instruction_policy import InstructionPolicy
from perception.policies.remote.policy import RemotePolicy
from perception.ros_io.messages import INSTRUCTION_TOPIC, STRING, Message


class InstructionSubscriber:
    def __init__(self, node: BaseNode, policy: InstructionPolicy | RemotePolicy) -> None:
        self._node, self._policy, self._input = node, policy, InstructionInput()
        self._log_task()
        topic_types = {node.rig.resolve_topic(INSTRUCTION_TOPIC): STRING}
        QosMatchingSubscriber(node, topic_types, self._on_instruction)

    def _on_instruction(self, message: Message) -> None:
        try:
            text = self._input.read_message(message, time.monotonic())
        except InputError as refusal:
            self._policy.refuse_instruction(str(refusal))  # the node's diagnostics log it, once
            return
        if text is not None:
            self._policy.set_instruction(text)
            self._log_task()

    def _log_task(self) -> None:
        if task := self._policy.task:
            self._node.get_logger().info(f"the instruction is read as {task!r}")
