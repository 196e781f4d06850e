"""`perception replay`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from perception.cli import outputs
from perception.cli.arguments import (
    add_demonstration_arguments,
    add_model_arguments,
    add_output_argument,
    add_ray_argument,
)
from perception.cli.server_arguments import add_server_arguments, make_server_config
from perception.errors import PerceptionError


def add_arguments(parser: ArgumentParser) -> None:
    add_demonstration_arguments(parser)
    add_output_argument(parser, "report.html and summary.json")
    add_model_arguments(parser)
    add_server_arguments(parser)
    add_ray_argument(parser)
    parser.add_argument("--tokens", action="store_true", help="also write tokens.npz")
    parser.add_argument("--rerun", action="store_true", help="also write a 3D recording for Rerun")


def run(arguments: Namespace) -> None:
    with outputs.open_output(arguments, outputs.REPLAY) as output_directory:
        summary = _run_replay(arguments, output_directory)
    for bag in summary["bags"]:
        print(f"{bag['name']}: {bag['frames']} frames")
        if error := bag["error"].get("position_mm"):
            print("  Position error: {policy} mm; standing still: {stand_still} mm".format(**error))
        for metric in ("retrieval", "matching"):
            if accuracy := bag.get("foresight", {}).get(metric):
                line = "{model}%; action-blind: {blind}%; chance: {chance}%".format(**accuracy)
                print(f"  {metric.title()}: {line}")
        for note in bag["notes"]:
            print(f"  {note}")
    print(f"Wrote {arguments.out / 'report.html'}")


def _run_replay(arguments: Namespace, output_directory: Path) -> dict[str, Any]:
    from perception.config.rig import load_rig
    from perception.datasets.factory import open_episodes
    from perception.evaluation.replay_input import check_readable

    server = make_server_config(arguments)
    if server and arguments.tokens:
        raise PerceptionError("A policy server has no tokens. Remove --tokens.")
    # Validate the bags before importing PyTorch, which takes seconds.
    sensors = arguments.rig and load_rig(arguments.rig)
    episodes = open_episodes(arguments.bags, sensors)
    for episode in episodes:
        check_readable(episode)
    from perception.evaluation.replay import ReplayConfig, replay_episodes
    from perception.utils.parallel import use_cluster

    config = ReplayConfig(
        arguments.model,
        arguments.engine,
        arguments.tokens,
        arguments.rerun,
        arguments.instruction,
        server,
        sensors,
    )
    shared_paths = [*arguments.bags, arguments.out, *filter(None, [arguments.model])]
    with use_cluster(arguments.ray, shared_paths):
        return replay_episodes(episodes, output_directory, config)
