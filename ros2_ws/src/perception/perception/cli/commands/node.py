"""`perception node`."""

from argparse import ArgumentParser, Namespace

from perception.cli.arguments import add_option_arguments, make_launch_options
from perception.nodes.options import NODES, OPTIONS, STACK
from perception.utils.signals import exit_on_signals


def add_arguments(parser: ArgumentParser) -> None:
    help_text = f"{STACK} stands for the mode's nodes from camera to policy or planner"
    parser.add_argument("names", nargs="+", choices=(STACK, *NODES), help=help_text)
    add_option_arguments(parser, *OPTIONS)
    parser.epilog = "Each option is also a ROS parameter: --ros-args -p NAME:=VALUE overrides it."


def run(arguments: Namespace) -> None:
    with exit_on_signals():  # until the ROS session defers them, there is nothing to clean up
        from perception.nodes.process import run_nodes

        run_nodes(arguments.names, make_launch_options(arguments), arguments.ros_argv)
