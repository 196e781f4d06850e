"""The entry point: parse the arguments, run one command, and print user errors as one line."""

import argparse
import gc
import logging
import os
import sys
from pathlib import Path
from typing import Any

from perception.cli.commands import (
    build,
    calibrate,
    collect,
    demo,
    doctor,
    evaluate,
    export,
    goal,
    node,
    pretrain_hop,
    pretrain_tobo,
    record,
    replay,
    track,
    train,
    up,
)
from perception.cli.errors import USER_ERRORS, format_error
from perception.nodes.options import EXECUTABLE_SUFFIX
from perception.utils.allocator import reuse_large_buffers

# By name: the command's module or a table of subcommands, and its help text.
_CommandTable = dict[str, tuple[Any, str]]
_PRETRAIN_METHODS: _CommandTable = {
    "tobo": (pretrain_tobo, "pre-train an encoder on unlabelled video"),
    "hop": (pretrain_hop, "pre-train a policy's trunk on bags with instructions"),
}
_COMMANDS: _CommandTable = {
    "demo": (demo, "run a task on the simulated FR3 over ROS 2 topics"),
    "up": (up, "launch the nodes without `ros2 launch`"),
    "record": (record, "record demonstrations on a rig, one bag each"),
    "goal": (goal, "save a goal image for the planner"),
    "collect": (collect, "record scripted demonstrations in simulation"),
    "export": (export, "convert bags to a LeRobot data set"),
    "train": (train, "train a model on bags or LeRobot data sets"),
    "pretrain": (_PRETRAIN_METHODS, "pre-train an encoder or a policy's trunk"),
    "track": (track, "propagate the first frame's labels through a recording"),
    "eval": (evaluate, "evaluate a model in closed loop, in simulation or on a rig"),
    "replay": (replay, "run inference on bags or LeRobot data sets, and write a report"),
    "calibrate": (calibrate, "estimate each camera's extrinsics without a marker"),
    "build": (build, "download the encoder and build the engines ahead of time"),
    "doctor": (doctor, "diagnose this machine or rig"),
    "node": (node, "run the named nodes in one process, as `up` does"),
}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="perception", description="RGB-D cameras in, safe motion of a Franka arm out."
    )
    _add_commands(parser, _COMMANDS, "COMMAND")
    return parser


def _add_commands(parser: argparse.ArgumentParser, commands: _CommandTable, metavar: str) -> None:
    subparsers = parser.add_subparsers(required=True, metavar=metavar)
    for name, (command, help_text) in commands.items():
        subparser = subparsers.add_parser(name, help=help_text, description=help_text)
        if isinstance(command, dict):
            _add_commands(subparser, command, "METHOD")
        else:
            command.add_arguments(subparser)
            subparser.set_defaults(run=command.run)


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    ros_index = argv.index("--ros-args") if "--ros-args" in argv else len(argv)
    arguments = build_parser().parse_args(argv[:ros_index])
    arguments.ros_argv = argv[ros_index:]
    logging.basicConfig(format="%(message)s")
    logging.getLogger("perception").setLevel(logging.INFO)
    # Matrix products are small here, and OpenBLAS's idle threads would spin for 70 ms after each.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    reuse_large_buffers()
    gc.set_threshold(20_000)  # at the default, garbage collection takes a third of the import time
    try:
        return int(arguments.run(arguments) or 0)
    except USER_ERRORS as error:
        print(f"perception: {format_error(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def run_node_executable() -> int:
    """The entry point of `franka_node` and its siblings, each of which is `perception node`."""
    return main(["node", Path(sys.argv[0]).name.removesuffix(EXECUTABLE_SUFFIX), *sys.argv[1:]])
