"""The dense policy: tokens and an instruction to an action chunk."""

from typing import Any, Self

import numpy as np
from scipy.special import expit

from perception.engines.network import Network
from perception.engines.runtime import Runtime
from perception.geometry import displace_pose
from perception.policies.checkpoint import Model
from perception.policies.dense.config import DenseConfig
from perception.policies.dense.engine_inputs import InputBuilder, build_policy_network
from perception.policies.dense.loaded_network import LoadedNetwork
from perception.policies.dense.model import DenseModel
from perception.policies.dense.network import STEP_FIELD_SIZES, DenseOutputs
from perception.policies.dense.pause_skipper import PauseSkipper
from perception.policies.hold import Hold, HoldReason
from perception.policies.instruction_policy import Instruction, InstructionPolicy
from perception.policies.language.matcher import UnknownInstructionError
from perception.policies.policy import PolicyContext
from perception.types import ActionChunk
from perception.vision.tokens import Tokens


class DensePolicy(InstructionPolicy):
    model_class = DenseModel

    config: DenseConfig

    def __init__(self, model: DenseModel, camera_count: int, runtime: Runtime) -> None:
        super().__init__(model, camera_count, runtime)
        self._networks = [LoadedNetwork(x, camera_count, runtime) for x in model.list_generations()]
        self.engine, self._active_config = self._networks[0].engine, model.config
        self._inputs = InputBuilder(model.config, camera_count, runtime.device)
        self._pause_skipper, self._is_target_found = PauseSkipper(), False
        self.streams = [self._inputs.stream]
        self._embedding = model.network.example_embedding.to(runtime.device)

    @classmethod
    def from_context(cls, model: Model[Any, Any], context: PolicyContext) -> Self:
        policy = super().from_context(model, context)
        if context.is_live:
            for network in policy._networks:
                network.embed_instruction("warm up")  # or the first instruction would stall
        return policy

    @classmethod
    def build_networks(cls, model: DenseModel, camera_count: int) -> list[Network]:
        return [build_policy_network(x, camera_count) for x in model.list_generations()]

    def reset(self) -> None:
        super().reset()
        self._pause_skipper, self._is_target_found = PauseSkipper(), False
        self._inputs.clear()

    def read_instruction(self, text: str) -> Instruction:
        """Selects the newest network that has the sentence, or else one that accepts it."""
        refusals = []
        for network in sorted(self._networks, key=lambda x: not x.rank_instruction(text)[0]):
            try:
                match = network.matcher.match_instruction(text)
                return Instruction(match.task, (network, network.embed_instruction(match.sentence)))
            except UnknownInstructionError as refusal:
                refusals.append((network.rank_instruction(text), refusal))
        raise max(refusals, key=lambda x: x[0])[1]

    def start_instruction(self, instruction: Instruction) -> None:
        super().start_instruction(instruction)
        network, embedding = instruction.encoding
        self.engine, self._active_config = network.engine, network.config
        self._embedding = embedding.to(self.runtime.device)
        self._is_target_found = False
        self._inputs.clear_summaries()  # their keypoints are the previous task's

    def predict_action_chunk(self, tokens: Tokens) -> ActionChunk | Hold:
        config = self._active_config
        inputs = self._inputs.build_inputs(tokens, self._embedding)
        outputs = DenseOutputs(*self.engine(*inputs))
        self.heatmap = outputs.heatmap
        steps = outputs.steps.cpu().numpy().astype(float)  # the only GPU sync in a frame
        if not np.isfinite(steps).all():
            self._inputs.clear()
            return Hold(HoldReason.INVALID_OUTPUT)
        self._inputs.store_summary(tokens, inputs, outputs.summary)
        motions, width_logits, flags = np.split(steps, np.cumsum(STEP_FIELD_SIZES), axis=1)
        done_logit, confidence, is_last_logit = flags[0]
        motions, width_logits = self._pause_skipper.advance_chunk(
            tokens.stamp_ns, tokens.hand.width_rate, motions, width_logits[:, 0]
        )
        # At half of its range, the safety supervisor keeps the gripper's state.
        widths = config.max_width * expit(width_logits * config.moves_gripper)
        is_grasping = widths[0] < config.max_width / 2 and tokens.hand.width > widths[0]
        self.update_carrying(tokens.stamp_ns, is_grasping and is_last_logit < 0)
        self._is_target_found |= bool(confidence >= config.start_confidence)
        if not self._is_target_found or confidence < config.min_confidence:
            return Hold(HoldReason.UNFAMILIAR_SCENE)
        if done_logit > 0:
            return Hold(HoldReason.DONE)
        poses = displace_pose(tokens.hand.pose, motions[:, :3], motions[:, 3:])
        return ActionChunk(
            tokens.stamp_ns,
            self.times,
            poses,
            widths,
            is_width_continuous=config.is_width_continuous,
        )
