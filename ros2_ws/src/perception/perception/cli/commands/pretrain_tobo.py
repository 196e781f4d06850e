"""`perception pretrain tobo`."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from perception.cli import outputs
from perception.cli.arguments import (
    add_bags_argument,
    add_training_arguments,
    get_encoder_overrides,
    parse_path,
    use_training_workers,
)
from perception.errors import PerceptionError


def add_arguments(parser: ArgumentParser) -> None:
    add_bags_argument(parser, "BAG_OR_VIDEO")
    help_text = "cpu (default), or paper for the published settings, which need a GPU"
    parser.add_argument("--preset", choices=("cpu", "paper"), default="cpu", help=help_text)
    parser.add_argument("--afresh", action="store_true", help="start from random weights")
    help_text = "masking ratio of the target frame (default: 0.9)"
    parser.add_argument("--mask", type=_parse_ratio, metavar="RATIO", help=help_text)
    help_text = "the validation set (default: the last tenth of the clips)"
    parser.add_argument("--held-back", type=parse_path, nargs="+", metavar="PATH", help=help_text)
    add_training_arguments(parser, "encoder", None)


def run(arguments: Namespace) -> None:
    with outputs.open_output(arguments, outputs.ENCODER) as output_directory:
        summary = _pretrain_encoder(arguments, output_directory)
    template = "{own_token} with their own token, {other_token} with another clip's"
    print(f"Pre-trained on {summary['clips']} clips, and wrote {arguments.out}")
    print(f"Cosine distance on validation clips: {template.format(**summary['distance'])}")


def _parse_ratio(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < 1:
            return float(text)
    raise ArgumentTypeError(f"expected a number between 0 and 1, got {text!r}")


def _pretrain_encoder(arguments: Namespace, output_directory: Path) -> dict[str, Any]:
    from perception.training.config import TrainConfig
    from perception.training.tobo.presets import PRESETS
    from perception.training.tobo.pretrain import pretrain_tobo
    from perception.vision.backbone import resolve_encoder_config

    if arguments.afresh and arguments.backbone:
        raise PerceptionError("--afresh and --backbone are mutually exclusive. Remove one.")
    preset = PRESETS[arguments.preset]
    preset = replace(preset, mask_ratio=arguments.mask or preset.mask_ratio)
    encoder = resolve_encoder_config(
        get_encoder_overrides(arguments), preset.encoder_settings, preset.grid
    )
    config = TrainConfig(encoder, arguments.steps or preset.steps, arguments.seed)
    with use_training_workers(arguments):
        return pretrain_tobo(
            arguments.bags,
            config,
            preset,
            output_directory,
            from_scratch=arguments.afresh,
            validation_paths=arguments.held_back,
        )
