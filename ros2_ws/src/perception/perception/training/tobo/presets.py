"""Hyperparameter presets for Token Bottleneck pre-training."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ToboPreset:
    encoder_settings: dict[str, Any]  # fields of `EncoderConfig`
    grid: tuple[int, int]  # patch columns and rows
    cache_scale: float  # cached image size relative to the input size, as a margin for cropping
    min_crop_fraction: float  # of each side
    decoder_size: tuple[int, int]  # width and depth
    batch_size: int  # frame pairs
    accumulation_steps: int  # batches per optimiser step
    steps: int
    learning_rate: float
    encoder_learning_rate_scale: float = 1.0  # factor on `learning_rate`
    mask_ratio: float = 0.9  # fraction of the later frame's patches that are masked


PRESETS = {
    # Its smallest crops have the scale of the policy's 224×168.
    "cpu": ToboPreset(
        encoder_settings={"blocks": 2},
        grid=(8, 6),
        cache_scale=2,
        min_crop_fraction=0.5,
        decoder_size=(96, 2),
        batch_size=8,
        accumulation_steps=1,
        steps=6000,
        learning_rate=2e-3,
        encoder_learning_rate_scale=0.2,
    ),
    # ViT-S/16 at 1,536 pairs a step, for as many steps as 400 epochs of Kinetics-400 have.
    "paper": ToboPreset(
        encoder_settings={"blocks": 12, "patch": 16},
        grid=(14, 14),
        cache_scale=1.25,
        min_crop_fraction=0.7,
        decoder_size=(512, 8),
        batch_size=96,
        accumulation_steps=16,
        steps=62_500,
        learning_rate=9e-4,
    ),
}
