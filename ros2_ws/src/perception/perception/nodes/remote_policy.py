"""The `policy` node with a policy server: sends it observations, and publishes its chunks."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from perception.control import conversions
from perception.nodes import topics, view_topics
from perception.nodes.action_node import ActionNode
from perception.nodes.base import ERROR, NodeStatus
from perception.nodes.forget_service import create_forget_service
from perception.nodes.instruction_subscriber import InstructionSubscriber
from perception.policies.remote.client import PendingReply, PolicyClient
from perception.policies.remote.config import ServerConfig
from perception.policies.remote.policy import RemotePolicy
from perception.ros_io.messages import STRING, build_message, serialize_message
from perception.types import Observation


class RemotePolicyNode(ActionNode):
    input_type = Observation

    def load(self) -> None:
        super().load()
        options = self.options
        assert options.policy_server is not None
        config = ServerConfig(options.policy_server, options.policy_preset)
        self._client, self._request_thread = PolicyClient(config, self.rig), ThreadPoolExecutor(1)
        self._policy = policy = RemotePolicy(self._send_request, self.rig.speed)
        policy.set_in_control(options.bag is not None)  # a bag plays without a supervisor
        policy.set_instruction(options.instruction or "")
        self._fault_publisher = self.create_topic_publisher(topics.POLICY_FAULT, STRING, 10)
        self._preview_publisher = self.create_topic_publisher(
            view_topics.PREVIEW, conversions.ACTIONS, 1
        )
        InstructionSubscriber(self, policy)
        create_forget_service(self, policy.reset)

    def destroy_node(self) -> None:
        if hasattr(self, "_client"):
            self._client.abort()
            self._request_thread.shutdown()
            self._client.close()
        super().destroy_node()

    def make_sample_inputs(self) -> Iterable[Observation]:
        return ()

    def on_control_change(self, is_in_control: bool, is_hand_back: bool) -> None:
        self._policy.set_in_control(is_in_control)

    def step(self, observation: Observation) -> None:
        policy = self._policy
        chunk = policy(observation)
        # Without actions the arm cannot be enabled, and so cannot start when a late server does.
        if policy.is_ready:
            self.publish_chunk(chunk)
        if policy.hold and policy.plan and self._preview_publisher.get_subscription_count():
            self._preview_publisher.publish(self.serialize_chunk(policy.plan))
        if policy.fault:
            self._fault_publisher.publish(
                serialize_message(build_message(STRING, str(policy.fault)))
            )

    def get_status(self) -> NodeStatus:
        policy = self._policy
        values = {f"server_{key}": x for key, x in policy.latency.compute_percentiles().items()}
        status = self.build_status(
            f"running: {policy.task}", {"task": policy.task, **values}, policy.hold
        )
        return status._replace(level=ERROR) if policy.fault else status

    def _send_request(self, observation: Observation, instruction: str) -> PendingReply:
        request_chunk = self._client.request_chunk
        return PendingReply(self._request_thread.submit(request_chunk, observation, instruction))
