"""`perception goal`."""

from argparse import ArgumentParser, Namespace

from perception.cli import outputs
from perception.cli.arguments import add_output_argument, add_rig_argument
from perception.errors import PerceptionError


def add_arguments(parser: ArgumentParser) -> None:
    help_text = "BAG@SECONDS, or a bag for its last frame (default: the rig's current frames)"
    parser.add_argument("source", nargs="?", help=help_text)
    add_rig_argument(parser, "with a bag, required only if the bag contains no calibration")
    add_output_argument(parser, "the goal image")


def run(arguments: Namespace) -> None:
    from perception.config.rig import load_rig
    from perception.datasets.goal_images import load_goal_image, save_goal_image

    rig = arguments.rig and load_rig(arguments.rig)
    with outputs.open_output(arguments, None) as output_directory:
        if arguments.source:
            frames = load_goal_image(arguments.source, rig)
        elif rig:
            from perception.nodes.tools.snapshot import capture_frames

            frames = capture_frames(rig)
        else:
            raise PerceptionError("Pass a bag, or --rig to capture the cameras' current frames.")
        save_goal_image(frames, output_directory)
    print(f"Wrote {arguments.out}")
