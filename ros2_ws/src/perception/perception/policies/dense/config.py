"""The dense policy's `model.json`."""

from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt

from perception.policies.config import PolicyConfig
from perception.policies.language.config import LanguageConfig
from perception.policies.modules.config import PointEncoderConfig


class DenseConfig(PolicyConfig):
    version: Literal[1] = 1
    kind: Literal["policy"] = "policy"
    architecture: Literal["dense"] = "dense"
    max_width: PositiveFloat  # m; the gripper's, by which widths are normalised
    moves_gripper: bool = True  # whether any demonstration did
    is_width_continuous: bool = False  # whether they commanded widths between open and closed
    # m of travel before the current pose, at which the hand's history is sampled
    trail_lags: tuple[PositiveFloat, ...] = Field(
        default=(0.02, 0.05, 0.1, 0.2, 0.35, 0.55), min_length=1
    )
    point_encoder: PointEncoderConfig = PointEncoderConfig()
    instruction_width: PositiveInt = 48
    query_width: PositiveInt = 64
    neighborhood_radius: PositiveInt = 3  # points on each side of a heatmap's peak
    neighborhood_width: PositiveInt = 48
    fusion_width: PositiveInt = 32
    action_width: PositiveInt = 256
    # Log-odds that the next keyframe is in view or in memory, below which the policy holds: until
    # it has found its target, and afterwards, when the arm may occlude that.
    start_confidence: float = -100.0
    min_confidence: float = -100.0
    # The model that this one was fine-tuned from. It runs the instructions that only it knows.
    base: "DenseConfig | None" = None

    def list_languages(self) -> list[LanguageConfig]:
        return [self.language, *(self.base.list_languages() if self.base else ())]
