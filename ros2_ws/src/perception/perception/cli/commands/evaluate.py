"""`perception eval`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from perception.cli import outputs
from perception.cli.arguments import (
    add_camera_arguments,
    add_episode_arguments,
    add_mode_arguments,
    add_model_arguments,
    add_output_argument,
    add_ray_argument,
    add_rig_argument,
    add_wording_argument,
    get_seeds,
    make_launch_options,
)
from perception.cli.server_arguments import add_server_arguments, make_server_config
from perception.errors import PerceptionError


def add_arguments(parser: ArgumentParser) -> None:
    add_episode_arguments(parser, episode_count=200, first_seed=100_000)
    add_camera_arguments(parser, "unseen")
    add_wording_argument(parser, None, "unseen, or fixed for a model trained only on those")
    add_model_arguments(parser)
    add_server_arguments(parser)
    add_output_argument(parser, "summary.json and videos of failed episodes")
    parser.add_argument("--blank", action="store_true", help="blank the camera, as a control")
    add_rig_argument(parser, "run trials on this rig, with an operator who labels each outcome")
    add_mode_arguments(parser)
    add_ray_argument(parser)


def run(arguments: Namespace) -> None:
    if arguments.rig is not None:
        _evaluate_on_rig(arguments)
        return
    with outputs.open_output(arguments, outputs.EVALUATION) as output_directory:
        summary = _evaluate_in_simulation(arguments, output_directory)
    low, high = summary["interval"]
    if refusals := [reason for reason in summary["failures"] if reason.startswith("refused")]:
        print(f"{len(refusals)} of the episodes could not start. The first was {refusals[0]}.")
    print(
        f"{summary['successes']} of {summary['episodes']} episodes succeeded "
        f"(95% interval {low:.1%} to {high:.1%}). Wrote {arguments.out / 'summary.json'}"
    )
    if videos := summary["videos"]:
        failure_count = len(summary["failures"])
        print(f"Videos of {len(videos)} of {failure_count} failures: {arguments.out}/failure_*.mp4")


def _evaluate_on_rig(arguments: Namespace) -> None:
    from perception.nodes.tools.trials import run_trials

    if arguments.ray:
        raise PerceptionError("Trials on a rig run sequentially. Remove --ray.")
    if (
        arguments.blank
        or arguments.wording
        or arguments.cameras != 1
        or arguments.views != "unseen"
        or arguments.policy_latency is not None
    ):
        raise PerceptionError(
            "--blank, --cameras, --policy-latency, --views and --wording are for a simulated "
            "task, not for --rig."
        )
    with outputs.lock_output(arguments):
        run_trials(make_launch_options(arguments), arguments.episodes, arguments.out)


def _evaluate_in_simulation(arguments: Namespace, output_directory: Path) -> dict[str, Any]:
    from perception.evaluation.closed_loop import EvalConfig, evaluate_model
    from perception.policies.config import PolicyConfig
    from perception.policies.factory import load_config
    from perception.sim.episode import EpisodeConfig
    from perception.sim.instructions import Wording, select_wording
    from perception.utils.parallel import use_cluster

    if arguments.instruction or arguments.goal or arguments.guide:
        raise PerceptionError(
            "--instruction, --goal and --guide need --rig. A simulated task sets its own."
        )
    if arguments.mode not in ("policy", "planner"):
        raise PerceptionError(
            f"--mode {arguments.mode} needs --rig. A simulated task evaluates a model."
        )
    wording: Wording = arguments.wording or "fixed"
    server = make_server_config(arguments)
    if not (arguments.wording or server) and isinstance(
        model_config := load_config(arguments.model), PolicyConfig
    ):
        wording = select_wording(model_config.language)
    episode_config = EpisodeConfig(arguments.task, arguments.views, wording, arguments.cameras)
    config = EvalConfig(episode_config, arguments.model, arguments.engine, arguments.blank, server)
    with use_cluster(arguments.ray, [arguments.model] if arguments.model else []):
        return evaluate_model(config, get_seeds(arguments), output_directory)
