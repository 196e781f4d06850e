"""`perception up`."""

import json
import time
from argparse import ArgumentParser, Namespace
from contextlib import suppress

from perception.cli.arguments import (
    add_option_arguments,
    make_launch_options,
)
from perception.cli.view_arguments import add_rerun_argument
from perception.errors import PerceptionError
from perception.nodes.options import MACHINE_HELP, OPTIONS, SPLIT_HELP


def add_arguments(parser: ArgumentParser) -> None:
    add_option_arguments(parser, *(name for name in OPTIONS if name != "rerun"))
    add_rerun_argument(parser)
    parser.add_argument("--split", action="store_true", help=SPLIT_HELP)
    parser.add_argument("--machine", choices=("robot", "workstation"), help=MACHINE_HELP)
    help_text = "print each process's ROS parameters as JSON, and exit"
    parser.add_argument("--describe", action="store_true", help=help_text)


def run(arguments: Namespace) -> None:
    from perception.nodes.graph import describe_processes, group_nodes
    from perception.nodes.process_group import ProcessGroup
    from perception.utils.signals import DeferredSignals

    if arguments.ros_argv:
        raise PerceptionError("`up` takes flags. Pass --ros-args to `perception node` instead.")
    options = make_launch_options(arguments)
    if arguments.describe:
        groups = group_nodes(options, arguments.split, arguments.machine)
        parameters = {name: options.to_parameters(nodes) for name, nodes in groups.items()}
        print(json.dumps(parameters, indent=2))
        return
    processes = describe_processes(options, arguments.split, arguments.machine)
    with (
        suppress(KeyboardInterrupt),
        DeferredSignals() as interrupts,
        ProcessGroup(processes) as launcher,
    ):
        while True:
            time.sleep(0.1)
            interrupts.raise_if_interrupted()
            try:
                launcher.check_processes()
            except PerceptionError:
                if (player := launcher.children.get("player")) and player.returncode == 0:
                    return  # playback reached the end of the bag
                raise
