"""`perception train`."""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, Any

from perception.cli import outputs
from perception.cli.arguments import (
    add_demonstration_arguments,
    add_descriptor_argument,
    add_training_arguments,
    make_train_config,
    open_training_episodes,
    parse_path,
    use_training_workers,
)
from perception.errors import PerceptionError

if TYPE_CHECKING:
    from perception.policies.factory import Architecture


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("kind", choices=["policy", "planner"])
    add_demonstration_arguments(parser)
    help_text = "dense (the default) or waypoint for a policy, mpc for a planner, or a plug-in's"
    parser.add_argument("--architecture", metavar="NAME", help=help_text)
    initialization = parser.add_mutually_exclusive_group()
    help_text = "fine-tune this model, or a trunk from `pretrain hop`"
    initialization.add_argument(
        "--from", dest="start", type=parse_path, metavar="MODEL", help=help_text
    )
    help_text = "never initialise a waypoint policy from the bundled one, as small data sets do"
    initialization.add_argument("--afresh", action="store_true", help=help_text)
    add_descriptor_argument(parser)
    add_training_arguments(parser, "model", 2000)


def run(arguments: Namespace) -> None:
    with outputs.open_output(arguments, outputs.MODELS[arguments.kind]) as output_directory:
        train_model = _select_architecture(arguments).import_trainer()
        config = make_train_config(arguments)
        with use_training_workers(arguments):
            summary = train_model(open_training_episodes(arguments), config, output_directory)
    print(f"Trained on {summary['episodes']} episodes, and wrote {arguments.out}")
    for name in ("waypoint", "hand"):
        if error := summary.get(f"{name}_error_mm"):
            print(
                f"{name.title()} error on {len(summary['held_back'])} validation episodes: "
                f"median {error['p50']} mm, 95th percentile {error['p95']} mm"
            )
    if "phases" in summary:
        _print_validation_report(summary)


def _print_validation_report(summary: dict[str, Any]) -> None:
    print(f"Median open-loop errors on {len(summary['held_back'])} validation episodes:")
    for name, errors in summary["phases"].items():
        print(
            f"  {name}: step {errors['position_mm']} mm and {errors['rotation_deg']}°, keyframe "
            f"{errors['keyframe_mm']} mm, gripper wrong in "
            f"{errors['gripper_error_percent']}% of frames"
        )
    for failure in summary["failures"]:
        print(f"Not learnt, in the phase {failure}.")
    if summary["failures"]:
        print("Train with more --steps or more episodes before running this model on an arm.")
    else:
        print("The model reproduces each phase's motion. Only closed-loop trials measure success.")


def _select_architecture(arguments: Namespace) -> "Architecture":
    """Without `--architecture`, a fine-tuned model keeps its own."""
    from perception.policies.config import read_header
    from perception.policies.factory import DEFAULT_ARCHITECTURES, get_architecture

    name = arguments.architecture or DEFAULT_ARCHITECTURES[arguments.kind]
    if arguments.start and not arguments.architecture:
        header = read_header(arguments.start)
        kind = "policy" if header.kind == "trunk" else header.kind
        name = header.architecture if kind == arguments.kind else name
    if (architecture := get_architecture(name)).kind != arguments.kind:
        raise PerceptionError(
            f"--architecture {name} is a {architecture.kind}, not a {arguments.kind}."
        )
    return architecture
