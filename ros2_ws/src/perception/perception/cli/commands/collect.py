"""`perception collect`."""

from argparse import ArgumentParser, Namespace

from perception.cli import outputs
from perception.cli.arguments import (
    add_camera_arguments,
    add_episode_arguments,
    add_output_argument,
    add_ray_argument,
    add_wording_argument,
    get_seeds,
)


def add_arguments(parser: ArgumentParser) -> None:
    add_episode_arguments(parser, episode_count=50, first_seed=0)
    add_camera_arguments(parser, "seen")
    add_wording_argument(parser, "fixed", "fixed")
    help_text = "script (default), or teleop to imitate the noise of human teleoperation"
    parser.add_argument("--style", choices=("script", "teleop"), default="script", help=help_text)
    help_text = "camera frame rate, in Hz; training needs few frames (default: 10)"
    parser.add_argument("--rate", type=int, choices=(1, 2, 5, 10), default=10, help=help_text)
    add_output_argument(parser, "the bags")
    add_ray_argument(parser)


def run(arguments: Namespace) -> None:
    from perception.sim.collect import DemonstrationStyle, collect_demonstrations
    from perception.sim.episode import EpisodeConfig
    from perception.utils.parallel import use_cluster

    config = EpisodeConfig(arguments.task, arguments.views, arguments.wording, arguments.cameras)
    style = DemonstrationStyle(arguments.style, arguments.rate)
    with outputs.lock_output(arguments), use_cluster(arguments.ray, [arguments.out]):
        bag_count = collect_demonstrations(config, get_seeds(arguments), arguments.out, style)
    print(f"Wrote {bag_count} of {arguments.episodes} demonstrations to {arguments.out}")
