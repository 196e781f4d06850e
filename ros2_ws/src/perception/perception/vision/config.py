"""Tokenisation settings. They are stored in the model, so inference matches training."""

from pathlib import Path
from typing import Literal, Self

from pydantic import Field, PositiveFloat, ValidationInfo, field_validator, model_validator

from perception.config.parsing import ConfigSection
from perception.types import DEFAULT_STEP_SECONDS

TOKEN_BUDGET = 1024  # patches per camera
BUNDLED_BACKBONE_PATH = "./backbone"  # relative to the model directory


class EncoderConfig(ConfigSection):
    backbone: str = "facebook/dinov2-small"  # a Hugging Face name or a local directory
    blocks: int = Field(default=2, ge=1)
    width: int = Field(default=224, gt=0)  # pixels; every camera's image is stretched to this size
    height: int = Field(default=168, gt=0)
    patch: int = Field(default=14, gt=0)
    grid: int = Field(default=4, ge=1, le=8)  # surface points along a patch's side
    # With "rays", depth is ignored, and each point is where its ray meets the base's xy plane.
    # With "image", the calibration is ignored too: see `nominal_camera`.
    points: Literal["depth", "rays", "image"] = "depth"
    # A point's colour: its cell's centre pixel, or the cell's mean, which does not alias a texture.
    point_colors: Literal["pixel", "mean"] = "pixel"
    # The memory bank's frame descriptor: a few channels of every patch, or the class token.
    descriptor: Literal["patches", "token"] = "patches"
    # Of RGB in [0, 1]. None uses the backbone's values.
    mean: tuple[float, float, float] | None = None
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = None
    digest: str | None = None  # of the weights that a model was trained on

    @field_validator("backbone")
    @classmethod
    def _resolve_bundled_backbone(cls, name: str, info: ValidationInfo) -> str:
        return (
            str(Path(info.context, name).resolve())
            if info.context and name == BUNDLED_BACKBONE_PATH
            else name
        )

    @model_validator(mode="after")
    def _check_image_size(self) -> Self:
        if self.width % self.patch or self.height % self.patch:
            raise ValueError(
                f"{self.width}×{self.height} is not a multiple of the patch size, {self.patch} px"
            )
        if self.patches > TOKEN_BUDGET:
            raise ValueError(f"{self.patches} patches exceed the token budget of {TOKEN_BUDGET}")
        return self

    @property
    def rows(self) -> int:
        return self.height // self.patch

    @property
    def columns(self) -> int:
        return self.width // self.patch

    @property
    def patches(self) -> int:
        return self.rows * self.columns


class MemoryConfig(ConfigSection):
    # Seconds between entries, and between a chunk's actions.
    step: float = Field(default=DEFAULT_STEP_SECONDS, ge=0.06)
    window: PositiveFloat = 10.0  # seconds after which a frame is evicted
    past_frames: int = Field(default=5, ge=1)
