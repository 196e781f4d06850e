"""The stack's options, from which the flags, ROS parameters and launch arguments derive.

Launch files and setup.py import this module in the system's Python, so it needs only the
standard library.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

from perception.errors import PerceptionError
from perception.policies.remote.config import PRESET_NAMES, parse_preset_name, parse_server_url

MODES = {
    "policy": ("camera", "encoder", "tokens", "policy"),
    "planner": ("camera", "encoder", "tokens", "planner"),
    "external": ("camera", "encoder", "tokens"),
}
REMOTE_STAGES = ("camera", "policy")  # with a policy server, which takes the images themselves
STAGE_NODES = tuple(dict.fromkeys(name for names in MODES.values() for name in names))
NODES = (*STAGE_NODES, "franka", "blackbox", "simulator", "player", "viewer")
RERUN_WINDOW = "window"
STACK = "stack"  # stands for all stage nodes of the mode
EXECUTABLE_SUFFIX = "_node"
# These two choose the processes, and so are no node's parameters.
SPLIT_HELP = "run each node in its own process"
MACHINE_HELP = "with two machines: robot runs the safety supervisor, workstation the other nodes"

_ENGINES = ("auto", "tensorrt", "openvino", "pytorch")
_MAX_INTEGER = 2**63 - 1  # of a ROS parameter

ParameterValue = str | int | list[str]


def parse_path(text: str) -> Path:
    try:
        return Path(text).expanduser().absolute()  # no shell expands the ~ in `rig:=~/rig.yaml`
    except RuntimeError as error:
        raise PerceptionError(f"cannot expand the home directory in {text!r}") from error


def parse_integer(text: str, minimum: int = 0) -> int:
    try:
        if minimum <= int(text) <= _MAX_INTEGER:
            return int(text)
    except ValueError:
        pass
    raise PerceptionError(f"expected an integer of at least {minimum}, got {text!r}")


def _parse_engine(text: str) -> str:
    if text not in _ENGINES:
        raise PerceptionError(f"expected one of {', '.join(_ENGINES)}, got {text!r}")
    return text


def _parse_rerun_target(text: str) -> str:
    if text != RERUN_WINDOW and not text.endswith(".rrd"):
        raise PerceptionError(f"expected {RERUN_WINDOW} or FILE.rrd, got {text!r}")
    return text if text == RERUN_WINDOW else str(parse_path(text))


def _parse_instruction(text: str) -> str:
    from perception.policies.language.normalization import validate_text

    validate_text(text)
    return text


class Option(NamedTuple):
    default: Any
    parse: Callable[[str], Any]  # of one value; raises PerceptionError
    metavar: str
    nodes: tuple[str, ...]  # that declare it as a parameter
    description: str

    @property
    def is_list(self) -> bool:
        return isinstance(self.default, tuple)


def _define_option(default: Any, *specification: Any) -> Any:
    return field(default=default, metadata={"option": Option(default, *specification)})


@dataclass(frozen=True)
class OptionValues:
    rig: Path | None = _define_option(
        None, parse_path, "FILE", NODES, "the rig file (default: the simulated FR3)"
    )
    bag: Path | None = _define_option(
        None,
        parse_path,
        "BAG",
        (*STAGE_NODES, "player", "viewer"),
        "a bag to play through the nodes, under /replay and without an arm",
    )
    model: Path | None = _define_option(
        None,
        parse_path,
        "DIR",
        (*STAGE_NODES, "simulator"),
        "a model directory (default: the bundled model)",
    )
    policy_server: str | None = _define_option(
        None,
        parse_server_url,
        "URL",
        (*STAGE_NODES, "simulator"),
        "ws://HOST:PORT of a server with openpi's protocol, to run instead of a model",
    )
    policy_preset: str | None = _define_option(
        None,
        parse_preset_name,
        "PRESET",
        ("policy",),
        f"the server's observations and actions: {', '.join(PRESET_NAMES)} "
        "(default: the one that it names, or else droid)",
    )
    mode: str = _define_option(
        "policy",
        str,
        "MODE",
        (*STAGE_NODES, "simulator", "player"),
        "policy (default), planner, or external to take actions from your own node",
    )
    engine: str = _define_option(
        "auto",
        _parse_engine,
        "ENGINE",
        STAGE_NODES,
        "tensorrt, openvino, pytorch, or auto (default) for the fastest of them",
    )
    instruction: str | None = _define_option(
        None,
        _parse_instruction,
        "TEXT",
        ("policy", "planner", "simulator", "player"),
        "the initial instruction; a message on perception/instruction replaces it",
    )
    goal: tuple[str, ...] = _define_option(
        (),
        str,
        "GOAL",
        ("planner", "simulator"),
        "the planner's initial goals, in order: each a saved goal image, a bag or BAG@SECONDS",
    )
    guide: Path | None = _define_option(
        None,
        parse_path,
        "MODEL",
        ("planner",),
        "a policy whose waypoints are the planner's initial samples",
    )
    task: str | None = _define_option(
        None,
        str,
        "TASK",
        ("simulator",),
        "the simulated task, or module:Class (default: place, or goal-reach for the planner)",
    )
    seed: int = _define_option(
        200_000,
        parse_integer,
        "SEED",
        ("simulator",),
        "the seed of the first simulated episode (default: 200000)",
    )
    rerun: str | None = _define_option(
        None,
        _parse_rerun_target,
        "FILE.rrd",
        ("viewer",),
        f"show the live view in Rerun: {RERUN_WINDOW}, or a file to record it to",
    )

    def __post_init__(self) -> None:
        if self.mode not in MODES:
            raise PerceptionError(
                f"There is no mode {self.mode!r}. The modes are {', '.join(MODES)}."
            )

    def get_stages(self) -> tuple[str, ...]:
        return REMOTE_STAGES if self.policy_server else MODES[self.mode]

    def to_arguments(self) -> list[str]:
        values = {name: x if OPTIONS[name].is_list else [x] for name, x in vars(self).items()}
        return [
            f"{get_flag(name)}={x}"
            for name, items in values.items()
            for x in items
            if x is not None
        ]

    def to_parameters(self, nodes: Collection[str]) -> dict[str, ParameterValue]:
        """The parameters that `nodes` declare. An option that is not set is an empty string."""
        names = [name for name, option in OPTIONS.items() if set(nodes) & set(option.nodes)]
        return {name: _to_parameter_value(getattr(self, name)) for name in names}


OPTIONS: dict[str, Option] = {x.name: x.metadata["option"] for x in fields(OptionValues)}


def get_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _to_parameter_value(value: Any) -> ParameterValue:
    if isinstance(value, tuple | list):
        return list(value)
    return value if isinstance(value, int) else str(value or "")


def parse_parameter(name: str, value: object) -> Any:
    """The option's value for a parameter's text, or list of texts. Empty means the default."""
    option = OPTIONS[name]
    texts: list[Any] = value if option.is_list and isinstance(value, list) else [value]
    try:
        if not all(isinstance(text, str) for text in texts):
            expected = "a list of strings" if option.is_list else "a single value"
            raise PerceptionError(f"expected {expected}, got {value!r}. Quote it if it is text")
        values = tuple(option.parse(text) for text in texts if text)
    except PerceptionError as error:
        raise PerceptionError(f"The parameter `{name}` is invalid: {error}.") from error
    return values if option.is_list else values[0] if values else option.default
