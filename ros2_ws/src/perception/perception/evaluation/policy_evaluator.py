"""Open-loop evaluation of a policy: its actions against the recorded motion."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor

from perception.datasets.episode_source import EndEffectorTrajectory
from perception.evaluation.action_error import compute_action_errors
from perception.geometry import Array
from perception.policies.hold import Hold
from perception.policies.instruction_policy import InstructionPolicy
from perception.types import ActionChunk
from perception.vision.tokens import Tokens


class PolicyEvaluator:
    stage_name, output_filename = "policy", "actions.npz"

    def __init__(self, policy: InstructionPolicy) -> None:
        self.config, self._policy = policy.config, policy
        # Otherwise a target that is occluded for 3 s would replay as a hold until the bag ends.
        self._policy.is_enabled = False

    @property
    def hold(self) -> Hold | None:
        return self._policy.hold

    @property
    def heatmap(self) -> Tensor:
        return self._policy.heatmap

    def reset(self) -> None:
        self._policy.reset()

    def apply_instruction(self, instruction: str | None, recorded_instruction: str) -> str:
        default = self.config.default_instruction
        text = instruction or (recorded_instruction if default is None else default)
        self._policy.set_instruction(text)
        return text

    def __call__(self, tokens: Tokens) -> ActionChunk:
        return self._policy(tokens)

    def make_output_row(self, tokens: Tokens, chunk: ActionChunk) -> dict[str, Any] | None:
        return make_action_row(self._policy.times, chunk)

    def compute_metrics(
        self, blocks: Iterable[dict[str, Array]], motions: dict[int, EndEffectorTrajectory]
    ) -> dict[str, Any]:
        return {"error": compute_action_errors(blocks, motions)}


def make_action_row(times: Array, chunk: ActionChunk) -> dict[str, Any]:
    """A row of `actions.npz`, for a chunk with a step at each of `times`. A hold is NaN."""
    is_hold = len(chunk.times) == 0
    return {
        "times": times,
        "poses": np.full((len(times), 4, 4), np.nan) if is_hold else chunk.poses,
        "widths": np.full(len(times), np.nan) if is_hold else chunk.widths,
    }
