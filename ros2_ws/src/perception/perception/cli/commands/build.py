"""`perception build`."""

from argparse import ArgumentParser, Namespace
from contextlib import nullcontext

from perception.cli import outputs
from perception.cli.arguments import add_model_arguments, add_rig_argument, parse_path


def add_arguments(parser: ArgumentParser) -> None:
    add_model_arguments(parser)
    add_rig_argument(parser, "sets the camera count (default: one)")
    parser.add_argument("--out", type=parse_path, metavar="DIR", help="also copy the engines here")


def run(arguments: Namespace) -> None:
    with outputs.lock_output(arguments) if arguments.out else nullcontext():
        from perception.cli.engine_builder import build_engines
        from perception.config.rig import load_rig

        camera_count = len(load_rig(arguments.rig).cameras)
        lines = build_engines(arguments.model, camera_count, arguments.engine, arguments.out)
    print("\n".join(lines))
