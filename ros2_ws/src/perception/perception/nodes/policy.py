"""The `policy` or `planner` node: runs any `Policy` on tokens, and publishes action chunks."""

from perception.evaluation.overlay import arrange_heatmaps
from perception.evaluation.view_messages import build_heatmap_message
from perception.nodes import view_topics
from perception.nodes.action_node import ActionNode
from perception.nodes.base import NodeStatus
from perception.nodes.goal_subscriber import GoalSubscriber
from perception.nodes.instruction_subscriber import InstructionSubscriber
from perception.nodes.worker import WorkerThread, lower_thread_priority
from perception.policies.factory import create_policy, load_model
from perception.policies.instruction_policy import InstructionPolicy
from perception.policies.policy import GoalPolicy, PolicyContext
from perception.ros_io.messages import IMAGE, serialize_message
from perception.vision.tokens import Tokens


class PolicyNode(ActionNode):
    input_type = Tokens

    def load(self) -> None:
        super().load()
        options = self.options
        context = PolicyContext(
            self.camera_count,
            self.runtime,
            self.rig,
            options.instruction,
            options.guide,
            is_live=True,
        )
        self._policy = policy = create_policy(load_model(options.model, self.config.kind), context)
        policy.is_enabled = False  # until the supervisor reports otherwise
        self._latest_tokens: Tokens | None = None
        self._heatmap_publisher = self.create_topic_publisher(view_topics.HEATMAP, IMAGE, 1)
        if isinstance(policy, InstructionPolicy):
            InstructionSubscriber(self, policy)
        if isinstance(policy, GoalPolicy):
            GoalSubscriber(self, policy, options.goal, lambda: self._latest_tokens)

    def create_worker(self) -> WorkerThread | None:
        if self._policy.is_slow:
            return WorkerThread(self.run, lower_thread_priority)
        if self.camera_count == 1 or self.runtime.device.type != "cpu":
            return None
        # On a small CPU, several cameras' stages in sequence take longer than a frame period.
        return WorkerThread(self.run, is_needed=lambda tokens: tokens.memory.is_inserted)

    def on_control_change(self, is_in_control: bool, is_hand_back: bool) -> None:
        self._policy.is_enabled = is_in_control
        if is_hand_back:
            self._policy.request_resume()

    def step(self, tokens: Tokens) -> None:
        self.publish_chunk(self._policy(tokens))
        if self.is_active:  # and not warming up
            self._latest_tokens = tokens

    def run(self, tokens: Tokens) -> None:
        super().run(tokens)
        # Last, so that no action waits for this.
        if self.is_active and self._heatmap_publisher.get_subscription_count():
            heatmaps = arrange_heatmaps(self._policy.heatmap.cpu().numpy(), self.config.encoder)
            message = build_heatmap_message(tokens.stamp_ns, heatmaps)
            self._heatmap_publisher.publish(serialize_message(message))

    def get_status(self) -> NodeStatus:
        policy = self._policy
        return self.build_status(*policy.get_status(), policy.refusal or policy.hold)
