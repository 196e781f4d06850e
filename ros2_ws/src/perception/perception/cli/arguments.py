"""Arguments that several commands share, and their conversion to config objects."""

import math
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from perception.errors import PerceptionError
from perception.nodes import options
from perception.nodes.options import OPTIONS

if TYPE_CHECKING:
    from perception.datasets.episode_source import EpisodeSource
    from perception.nodes.graph import LaunchOptions
    from perception.training.config import TrainConfig

_TASK_HELP = (
    "place (default), stack, sort, order, recall, drawer, disturbed, wipe, place-small, pour, "
    "door, clear, pen, insert or upright; for the planner goal-reach, goal-place, goal-push or "
    "play; or module:Class for your own"
)


T = TypeVar("T")


def _make_argument_type(parse: Callable[[str], T]) -> Callable[[str], T]:
    def parse_argument(text: str) -> T:
        try:
            return parse(text)
        except PerceptionError as error:
            raise ArgumentTypeError(str(error)) from error

    return parse_argument


parse_path = _make_argument_type(options.parse_path)
parse_instruction = _make_argument_type(OPTIONS["instruction"].parse)


def make_integer_parser(minimum: int) -> Callable[[str], int]:
    return _make_argument_type(partial(options.parse_integer, minimum=minimum))


def _parse_views(text: str) -> str:
    try:
        if text in ("seen", "unseen") or math.isfinite(float(text)):
            return text
    except ValueError:
        pass
    raise ArgumentTypeError(f"expected seen, unseen or an azimuth in degrees, got {text!r}")


def add_rig_argument(parser: ArgumentParser, help_text: str, required: bool = False) -> None:
    parser.add_argument("--rig", type=parse_path, metavar="FILE", required=required, help=help_text)


def add_option_arguments(parser: ArgumentParser, *names: str) -> None:
    """Add the flags of the named `OPTIONS`."""
    for name in names:
        option = OPTIONS[name]
        parser.add_argument(
            f"--{name.replace('_', '-')}",
            action="append" if option.is_list else "store",
            type=_make_argument_type(option.parse),
            default=[] if option.is_list else option.default,
            metavar=option.metavar,
            help=option.description + ("; repeatable" if option.is_list else ""),
        )


def add_model_arguments(parser: ArgumentParser) -> None:
    add_option_arguments(parser, "model", "engine")


def add_engine_argument(parser: ArgumentParser) -> None:
    add_option_arguments(parser, "engine")


def add_output_argument(parser: ArgumentParser, contents: str, default: str | None = None) -> None:
    help_text = f"output directory for {contents}" + (f" (default: {default})" if default else "")
    parser.add_argument(
        "--out",
        type=parse_path,
        metavar="DIR",
        default=default,
        required=not default,
        help=help_text,
    )


def add_episode_arguments(parser: ArgumentParser, episode_count: int, first_seed: int) -> None:
    parser.add_argument("--task", default="place", help=_TASK_HELP)
    parser.add_argument(
        "--episodes",
        type=make_integer_parser(1),
        default=episode_count,
        metavar="N",
        help=f"default: {episode_count}",
    )
    help_text = f"seed of the first episode (default: {first_seed})"
    parser.add_argument("--seed", type=make_integer_parser(0), default=first_seed, help=help_text)


def add_camera_arguments(parser: ArgumentParser, default_views: str) -> None:
    help_text = f"seen, unseen, or a fixed camera's azimuth in degrees (default: {default_views})"
    parser.add_argument("--views", type=_parse_views, default=default_views, help=help_text)
    help_text = "the second is on the wrist, and the third across the table (default: 1)"
    parser.add_argument("--cameras", type=int, choices=(1, 2, 3), default=1, help=help_text)


def add_wording_argument(parser: ArgumentParser, default: str | None, default_help: str) -> None:
    help_text = (
        "fixed uses one instruction and the same objects; seen and unseen vary both "
        f"(default: {default_help})"
    )
    choices = ("fixed", "seen", "unseen")
    parser.add_argument("--wording", choices=choices, default=default, help=help_text)


def add_bags_argument(
    parser: ArgumentParser, metavar: str = "BAG", help_text: str = "or a directory of them"
) -> None:
    parser.add_argument("bags", type=parse_path, nargs="+", metavar=metavar, help=help_text)


def add_ray_argument(parser: ArgumentParser) -> None:
    help_text = "distribute the jobs over this Ray cluster (default: over this machine's cores)"
    parser.add_argument("--ray", metavar="ADDRESS", help=help_text)


def add_encoder_arguments(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("encoder")
    group.add_argument("--backbone", help="a Hugging Face name or a directory: DINOv2 or plain ViT")
    group.add_argument("--blocks", type=int, help="number of transformer blocks to run")
    group.add_argument("--size", type=int, nargs=2, metavar=("W", "H"), help="input, in pixels")
    group.add_argument("--patch", type=int, help="patch size, in pixels")


def add_training_arguments(parser: ArgumentParser, artifact: str, steps: int | None) -> None:
    add_output_argument(parser, f"the {artifact}")
    help_text = f"default: {steps or 'from the preset'}"
    parser.add_argument("--steps", type=make_integer_parser(1), default=steps, help=help_text)
    parser.add_argument("--seed", type=make_integer_parser(0), default=0)
    parser.add_argument("--overwrite", action="store_true", help=f"replace the {artifact} in --out")
    add_ray_argument(parser)
    add_encoder_arguments(parser)


def add_demonstration_arguments(parser: ArgumentParser) -> None:
    help_text = "or a directory of them, a LeRobot data set, or its mapping file"
    add_bags_argument(parser, help_text=help_text)
    add_rig_argument(parser, "default: the rig stored in each bag, or inferred from its topics")
    parser.add_argument(
        "--instruction",
        type=parse_instruction,
        help="for all bags (default: the one stored in each bag)",
    )


def add_descriptor_argument(parser: ArgumentParser) -> None:
    help_text = "the memory bank's frame descriptor (default: patches)"
    parser.add_argument("--descriptor", choices=("patches", "token"), help=help_text)


def add_mode_arguments(parser: ArgumentParser) -> None:
    add_option_arguments(parser, "mode", "instruction", "goal", "guide")


def get_seeds(arguments: Namespace) -> range:
    return range(arguments.seed, arguments.seed + arguments.episodes)


def get_encoder_overrides(arguments: Namespace) -> dict[str, Any]:
    """Return the `EncoderConfig` fields that the command line sets."""
    names = ("backbone", "blocks", "patch", "descriptor")
    values = {name: getattr(arguments, name, None) for name in names}
    values |= dict(zip(("width", "height"), arguments.size or (), strict=False))
    return {name: value for name, value in values.items() if value is not None}


def make_launch_options(arguments: Namespace) -> "LaunchOptions":
    from perception.nodes.graph import LaunchOptions

    return LaunchOptions(
        **{name: value for name, value in vars(arguments).items() if name in OPTIONS}
    )


def open_training_episodes(arguments: Namespace) -> list["EpisodeSource"]:
    from perception.config.rig import load_rig
    from perception.datasets.factory import open_episodes

    return open_episodes(arguments.bags, arguments.rig and load_rig(arguments.rig))


def make_train_config(arguments: Namespace) -> "TrainConfig":
    from perception.training.config import TrainConfig
    from perception.vision.backbone import resolve_encoder_config

    overrides, initial_model = get_encoder_overrides(arguments), getattr(arguments, "start", None)
    if overrides and initial_model:
        raise PerceptionError(
            "Fine-tuning keeps the model's encoder. Remove --from, or the encoder options."
        )
    return TrainConfig(
        encoder=resolve_encoder_config(overrides),
        steps=arguments.steps,
        seed=arguments.seed,
        instruction=arguments.instruction,
        pretrained_path=initial_model,
        from_scratch=getattr(arguments, "afresh", True),
    )


def use_training_workers(arguments: Namespace) -> AbstractContextManager[None]:
    """Run parallel jobs on the `--ray` cluster, if any. Its nodes must share the input paths."""
    from perception.utils.files import get_cache_directory
    from perception.utils.parallel import use_cluster

    paths = [getattr(arguments, "start", None), *(getattr(arguments, "held_back", None) or ())]
    if arguments.backbone and Path(arguments.backbone).is_dir():
        paths.append(Path(arguments.backbone).resolve())
    return use_cluster(
        arguments.ray, [*arguments.bags, get_cache_directory(""), *filter(None, paths)]
    )
