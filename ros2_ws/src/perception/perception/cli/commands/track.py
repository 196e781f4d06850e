"""`perception track`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from perception.cli import outputs
from perception.cli.arguments import (
    add_encoder_arguments,
    add_engine_argument,
    add_output_argument,
    get_encoder_overrides,
    parse_path,
)
from perception.errors import PerceptionError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", type=parse_path, metavar="BAG_OR_VIDEO")
    help_text = "the first frame's labels, with 0 for the background"
    parser.add_argument("--mask", type=parse_path, metavar="PNG", help=help_text)
    help_text = "a keypoint in the first frame, in pixels from its top left; repeatable"
    parser.add_argument(
        "--point",
        type=float,
        nargs=2,
        action="append",
        default=[],
        metavar=("X", "Y"),
        help=help_text,
    )
    help_text = "ground-truth masks to score against, one per frame"
    parser.add_argument("--truth", type=parse_path, metavar="DIR", help=help_text)
    parser.add_argument("--topic", help="the image topic, if the bag has several cameras")
    add_output_argument(parser, "masks/, overlay.mp4 and summary.json")
    parser.add_argument("--overwrite", action="store_true", help="replace the results in --out")
    parser.add_argument("--model", type=parse_path, metavar="DIR", help="use this model's encoder")
    add_engine_argument(parser)
    add_encoder_arguments(parser)


def run(arguments: Namespace) -> None:
    with outputs.open_output(arguments, outputs.TRACK) as output_directory:
        summary = _run_tracking(arguments, output_directory)
    score = f" Mean IoU: {summary['mean_iou']}." if summary.get("mean_iou") is not None else ""
    print(f"Tracked {summary['frames']} frames, and wrote {arguments.out}.{score}")


def _run_tracking(arguments: Namespace, output_directory: Path) -> dict[str, Any]:
    from perception.evaluation.track import TrackingConfig, track_labels

    overrides = get_encoder_overrides(arguments)
    if overrides and arguments.model:
        raise PerceptionError("--model sets the encoder. Remove it, or the encoder options.")
    config = TrackingConfig(
        source=arguments.source,
        topic=arguments.topic,
        mask=arguments.mask,
        points=arguments.point,
        truth_directory=arguments.truth,
        model_directory=arguments.model,
        engine=arguments.engine,
        encoder_overrides=overrides,
    )
    return track_labels(config, output_directory)
