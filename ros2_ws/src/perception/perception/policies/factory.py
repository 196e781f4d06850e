"""Resolves an architecture's name to its classes. Importing this module does not load PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, cast

from perception.errors import PerceptionError
from perception.policies.config import (
    ModelConfig,
    check_kind,
    read_config,
    read_header,
    resolve_model_directory,
)

if TYPE_CHECKING:
    from perception.datasets.episode_source import EpisodeSource
    from perception.policies.checkpoint import Model
    from perception.policies.policy import Policy, PolicyContext
    from perception.training.config import TrainConfig

    TrainFunction = Callable[[list[EpisodeSource], TrainConfig, Path], dict[str, Any]]

ENTRY_POINT_GROUP = "perception.architectures"


@dataclass(frozen=True)
class Architecture:
    """Parts are named as `module:attribute`, so that each process imports only those it uses."""

    kind: str  # "policy" or "planner"
    config: str  # a subclass of ModelConfig
    policy: str  # a subclass of InstructionPolicy or GoalPolicy
    trainer: str  # writes a model directory, and returns its `training.json`

    def import_config_class(self) -> type[ModelConfig]:
        return cast("type[ModelConfig]", resolve_name(self.config))

    def import_policy_class(self) -> "type[Policy]":
        return cast("type[Policy]", resolve_name(self.policy))

    def import_trainer(self) -> "TrainFunction":
        return cast("TrainFunction", resolve_name(self.trainer))


ARCHITECTURES = {
    "dense": Architecture(
        "policy",
        "perception.policies.dense.config:DenseConfig",
        "perception.policies.dense.policy:DensePolicy",
        "perception.policies.dense.training.train:train_policy",
    ),
    "waypoint": Architecture(
        "policy",
        "perception.policies.waypoint.config:WaypointConfig",
        "perception.policies.waypoint.policy:WaypointPolicy",
        "perception.policies.waypoint.training.train:train_policy",
    ),
    "mpc": Architecture(
        "planner",
        "perception.policies.mpc.config:PlannerConfig",
        "perception.policies.mpc.planner:Planner",
        "perception.policies.mpc.training.train:train_planner",
    ),
}
DEFAULT_ARCHITECTURES = {"policy": "dense", "planner": "mpc"}


@cache
def get_architecture(name: str) -> Architecture:
    """Looks in `ARCHITECTURES`, and then in installed packages' `ENTRY_POINT_GROUP`."""
    if name in ARCHITECTURES:
        return ARCHITECTURES[name]
    plugins = entry_points(group=ENTRY_POINT_GROUP)
    if name not in plugins.names:
        names = ", ".join([*ARCHITECTURES, *sorted(plugins.names)])
        raise PerceptionError(f"There is no architecture {name!r}. Those installed are {names}.")
    return cast("Architecture", plugins[name].load())


def load_config(directory: Path | None, kind: str | None = None) -> ModelConfig:
    """Reads a model of any architecture. `directory` None is the shipped one; `kind` None, any."""
    directory = resolve_model_directory(directory, kind or "policy")
    header = read_header(directory)
    check_kind(directory, header, kind or header.kind)
    schema = get_architecture(header.architecture).import_config_class()
    return read_config(directory, schema, header.kind)


def load_model(directory: Path | None, kind: str | None = None) -> "Model[Any, Any]":
    """Loads a model that can act. Arguments are as for `load_config`."""
    config = load_config(directory, kind)
    architecture = get_architecture(config.architecture)
    return architecture.import_policy_class().model_class.load(directory, architecture.kind)


def get_policy_class(model: "Model[Any, Any]") -> "type[Policy]":
    return get_architecture(model.config.architecture).import_policy_class()


def create_policy(model: "Model[Any, Any]", context: "PolicyContext") -> "Policy":
    return get_policy_class(model).from_context(model, context)
