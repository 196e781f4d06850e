"""`perception export`."""

from argparse import ArgumentParser, Namespace

from perception.cli import outputs
from perception.cli.arguments import (
    add_demonstration_arguments,
    add_output_argument,
    make_integer_parser,
    open_training_episodes,
)


def add_arguments(parser: ArgumentParser) -> None:
    add_demonstration_arguments(parser)
    parser.add_argument("--format", choices=["lerobot"], default="lerobot", help="version 3.0")
    add_output_argument(parser, "the data set")
    help_text = "skip or repeat frames to reach this rate (default: the cameras' rate)"
    parser.add_argument("--fps", type=make_integer_parser(1), help=help_text)
    help_text = "resize the images, in pixels (default: each camera's size)"
    parser.add_argument(
        "--size", type=make_integer_parser(16), nargs=2, metavar=("W", "H"), help=help_text
    )
    help_text = "H.264 quality of the colour images, from 0 (lossless) to 51 (default: 18)"
    parser.add_argument(
        "--crf", type=int, choices=range(52), default=18, metavar="N", help=help_text
    )


def run(arguments: Namespace) -> None:
    from perception.datasets.lerobot.export import ExportConfig, export_episodes

    size = arguments.size and tuple(arguments.size)
    config = ExportConfig(arguments.fps, size, arguments.crf, arguments.instruction)
    with outputs.lock_output(arguments):
        episodes = open_training_episodes(arguments)
        export_episodes(episodes, arguments.out, config)
    print(f"Wrote {len(episodes)} episodes to {arguments.out}")
