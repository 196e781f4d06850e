"""`perception demo`."""

from argparse import ArgumentParser, Namespace

from perception.cli import outputs
from perception.cli.arguments import (
    add_episode_arguments,
    add_model_arguments,
    add_option_arguments,
    add_output_argument,
    add_rig_argument,
    make_launch_options,
)
from perception.cli.view_arguments import add_rerun_argument
from perception.nodes.options import OPTIONS


def add_arguments(parser: ArgumentParser) -> None:
    add_episode_arguments(parser, episode_count=3, first_seed=OPTIONS["seed"].default)
    add_rig_argument(parser, "a simulated rig (default: launch/rigs/sim.yaml)")
    add_model_arguments(parser)
    add_option_arguments(parser, "policy_server", "policy_preset")
    add_rerun_argument(parser)
    add_output_argument(parser, "the video and the summary", "out/demo")


def run(arguments: Namespace) -> int:
    from perception.nodes.tools.demo import run_demo

    with outputs.open_output(arguments, outputs.DEMO) as output_directory:
        all_succeeded = run_demo(
            make_launch_options(arguments), arguments.episodes, output_directory
        )
    print(f"The video is {arguments.out / 'demo.mp4'}")
    return 0 if all_succeeded else 1
