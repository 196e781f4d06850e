"""A model's `model.json`. Importing this module does not load PyTorch."""

import json
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, Field

from perception.config.parsing import ConfigSection, validate_config
from perception.errors import PerceptionError
from perception.policies.language.config import LanguageConfig
from perception.policies.migrations import add_architecture_key, get_current_version
from perception.utils.files import get_resource_path
from perception.vision.config import EncoderConfig, MemoryConfig

CONFIG_FILE = "model.json"


class ModelConfig(ConfigSection):
    """The settings that every architecture has."""

    version: int = 1  # of the architecture's format
    kind: str  # "policy", "planner", or "trunk": a pre-trained policy that cannot act
    architecture: str  # a name that `policies.factory` resolves
    encoder: EncoderConfig
    channels: int = Field(gt=0)  # of the encoder's features
    memory: MemoryConfig
    tool: tuple[float, float, float] = (0, 0, 0)  # the rig's `tool.offset` in the recordings
    horizon: int = Field(default=8, ge=1)  # steps in an action chunk


class PolicyConfig(ModelConfig):
    """For an architecture that follows instructions."""

    kind: str = "policy"
    language: LanguageConfig

    def list_languages(self) -> list[LanguageConfig]:
        """One for each network that the model holds."""
        return [self.language]

    @property
    def default_instruction(self) -> str | None:
        """The model's only instruction. With several, there is none until the user gives one."""
        is_single = len(self.list_languages()) == 1 and self.language.only_example
        return self.language.example if is_single else None


class ModelHeader(BaseModel):
    """The keys that identify a stored model's format."""

    version: int
    kind: str = "policy"
    architecture: str


ConfigT = TypeVar("ConfigT", bound=ModelConfig)


def resolve_model_directory(directory: Path | None, kind: str = "policy") -> Path:
    """None selects the shipped model of that kind."""
    return directory or get_resource_path(f"models/{kind}")


def read_header(directory: Path | None) -> ModelHeader:
    return _read_config_file(resolve_model_directory(directory))[0]


def read_config(directory: Path | None, schema: type[ConfigT], kind: str | None = None) -> ConfigT:
    """Reads and migrates the config. Raises PerceptionError for another `kind` or architecture.

    Args:
        kind: None expects the schema's default.
    """
    defaults = {name: field.default for name, field in schema.model_fields.items()}
    kind = kind or defaults["kind"]
    directory = resolve_model_directory(directory, kind)
    header, content = _read_config_file(directory)
    check_kind(directory, header, kind)
    if header.architecture != defaults["architecture"]:
        raise PerceptionError(
            f"{directory} holds a {header.architecture} {kind}, "
            f"but this needs a {defaults['architecture']} {kind}."
        )
    content["version"] = get_current_version(header.architecture, header.version)
    if content["version"] != defaults["version"]:
        raise PerceptionError(
            f"{directory} has format version {header.version}, which this release cannot read. "
            "Upgrade `perception`, or train the model again."
        )
    return validate_config(content, schema, str(directory / CONFIG_FILE), directory)


def check_kind(directory: Path, header: ModelHeader, kind: str) -> None:
    if header.kind != kind:
        hint = " Fine-tune it with `perception train policy --from`." * (header.kind == "trunk")
        raise PerceptionError(f"{directory} holds a {header.kind}, but this needs a {kind}.{hint}")


def _read_config_file(directory: Path) -> tuple[ModelHeader, dict[str, Any]]:
    """`read_yaml` would take 0.1 s for each thousand `instructions`, in every node."""
    if not (path := directory / CONFIG_FILE).is_file():
        raise PerceptionError(
            f"There is no model in {directory}: it has no {CONFIG_FILE}. "
            "Name a directory that `perception train` wrote."
        )
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise PerceptionError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise PerceptionError(f"{path} is not valid JSON: {error}") from error
    if isinstance(content, dict):
        add_architecture_key(content)
    return validate_config(content, ModelHeader, str(path), directory), content
