"""The waypoint policy: tokens and an instruction to an action chunk."""

from typing import Any, Self

import numpy as np
import torch
from scipy.special import expit

from perception.engines.network import Network
from perception.engines.runtime import Runtime
from perception.geometry import Array, displace_pose
from perception.policies.checkpoint import Model
from perception.policies.hold import Hold, HoldReason
from perception.policies.instruction_policy import Instruction, InstructionPolicy
from perception.policies.policy import PolicyContext
from perception.policies.waypoint.engine_inputs import InputBuilder, build_policy_network
from perception.policies.waypoint.instruction_parser import Steps
from perception.policies.waypoint.instructions import InstructionInterpreter
from perception.policies.waypoint.model import WaypointModel
from perception.policies.waypoint.network import Flags, PolicyOutputs
from perception.policies.waypoint.state import PolicyState
from perception.robots.franka import FRANKA_HAND
from perception.types import ActionChunk
from perception.vision.scene import make_hand_vector
from perception.vision.tokens import Tokens


def make_action_chunk(tokens: Tokens, times: Array, actions: Array) -> ActionChunk:
    """The action head's outputs, anchored at the hand's pose when the frame was taken."""
    poses = displace_pose(tokens.hand.pose, actions[:, :3], actions[:, 3:6])
    return ActionChunk(tokens.stamp_ns, times, poses, FRANKA_HAND.max_width * expit(-actions[:, 6]))


class WaypointPolicy(InstructionPolicy):
    model_class = WaypointModel

    def __init__(self, model: WaypointModel, camera_count: int, runtime: Runtime) -> None:
        super().__init__(model, camera_count, runtime)
        self.engine = runtime.load(build_policy_network(model, camera_count))
        self.interpreter, self._tracker = InstructionInterpreter(model), model.network.tracker
        steps = model.network.example_steps.to(runtime.device)
        self._inputs = InputBuilder(model.config, camera_count, steps)
        self.streams = [self._inputs.stream]
        self._moves_gripper = model.config.moves_gripper

    @classmethod
    def from_context(cls, model: Model[Any, Any], context: PolicyContext) -> Self:
        policy = super().from_context(model, context)
        if context.is_live and not policy.config.language.only_example:
            policy.interpreter.sentence_encoder(["warm up"])  # or the first instruction would stall
        return policy

    @classmethod
    def build_networks(cls, model: WaypointModel, camera_count: int) -> list[Network]:
        return [build_policy_network(model, camera_count)]

    @property
    def state(self) -> PolicyState:
        return self._inputs.policy_state

    def reset(self) -> None:
        super().reset()
        self._inputs.clear()

    def read_instruction(self, text: str) -> Instruction:
        return self.interpreter.read_instruction(text)

    def start_instruction(self, instruction: Instruction) -> None:
        super().start_instruction(instruction)
        self._inputs.set_instruction(instruction.encoding)

    def get_remaining_waypoints(self, tokens: Tokens) -> Array:
        """After a call with these tokens, the next visible waypoints, [W, 5].

        Each has a position, a yaw, and 1 if the gripper is closed after it.
        """
        if self.hold or self.instruction is None:
            return np.empty((0, 5), "f4")
        hand = tokens.hand
        steps = Steps.from_packed(self.instruction.encoding.steps[None, :-2])
        vector = torch.from_numpy(make_hand_vector(hand.pose, hand.width, hand.width_rate))
        waypoints = self._tracker.compute_waypoints(
            self.state.tracks[None].cpu(), steps, vector[None]
        )
        yaw = torch.atan2(waypoints.heading[..., 1:], waypoints.heading[..., :1])
        first = max(int(self.state.progress) - 1, 0)
        rows = torch.cat([waypoints.position, yaw, steps.role[..., 3:]], dim=2)[0, first:]
        is_valid = waypoints.is_visible * (steps.role[..., :1] - steps.role[..., 1:2])
        return np.asarray(rows[is_valid[0, first:, 0].cumprod(0) > 0])

    def predict_action_chunk(self, tokens: Tokens) -> ActionChunk | Hold:
        outputs = PolicyOutputs.from_tensors(self.engine(*self._inputs.build_inputs(tokens)))
        self.heatmap = outputs.heatmap
        actions = outputs.actions.cpu().numpy().astype(float)  # the only GPU sync in a frame
        if not np.isfinite(actions).all():
            self._inputs.clear()  # otherwise NaN would persist in the state
            return Hold(HoldReason.INVALID_OUTPUT)
        self._inputs.store_state(tokens, outputs.state)
        flags = Flags(*(actions[0, 7:] > 0.5).tolist())
        self.update_carrying(tokens.stamp_ns, flags.is_carrying)
        if flags.is_finished:
            return Hold(HoldReason.DONE)
        if not flags.is_target_found:
            return Hold(HoldReason.TARGET_NOT_FOUND)
        if not self._moves_gripper:
            actions[:, 6] = 0  # half open, at which the supervisor keeps the gripper's state
        return make_action_chunk(tokens, self.times, actions)
