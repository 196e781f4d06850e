"""Loads and saves a model directory: `model.json` and `weights.safetensors`."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import nn

from perception.errors import PerceptionError
from perception.policies.config import (
    CONFIG_FILE,
    ConfigT,
    read_config,
    read_header,
    resolve_model_directory,
)
from perception.policies.migrations import migrate_weights
from perception.utils.files import write_atomically
from perception.vision.config import BUNDLED_BACKBONE_PATH

WEIGHTS_FILE = "weights.safetensors"

NetworkT = TypeVar("NetworkT", bound=nn.Module)


@dataclass(frozen=True)
class Model(Generic[ConfigT, NetworkT]):
    """A config and its network. Each architecture's subclass names the two classes."""

    config_class: ClassVar[type[Any]]
    network_class: ClassVar[type[Any]]  # constructed with the config

    config: ConfigT
    network: NetworkT

    @classmethod
    def load(cls, directory: Path | None = None, kind: str | None = None) -> Self:
        """Loads the model in `directory`, or the shipped one if that is None."""
        config = read_config(directory, cls.config_class, kind)
        directory = resolve_model_directory(directory, config.kind)
        return cls(config, _load_weights(cls.network_class(config), directory))

    def save(self, directory: Path) -> None:
        """A local backbone is copied in, so that the directory works on any machine."""
        config = self.config
        directory.mkdir(parents=True, exist_ok=True)
        if (source := Path(config.encoder.backbone)).is_absolute():
            (directory / BUNDLED_BACKBONE_PATH).mkdir(exist_ok=True)
            for name in ("config.json", "model.safetensors"):
                with write_atomically(directory / BUNDLED_BACKBONE_PATH / name) as path:
                    shutil.copyfile(source / name, path)
            encoder = config.encoder.model_copy(update={"backbone": BUNDLED_BACKBONE_PATH})
            config = config.model_copy(update={"encoder": encoder})
        weights = {name: x.cpu().contiguous() for name, x in self.network.state_dict().items()}
        with (
            write_atomically(directory / CONFIG_FILE) as config_path,
            write_atomically(directory / WEIGHTS_FILE) as weights_path,
        ):
            weights_path.write_bytes(save(weights))
            config_path.write_text(config.model_dump_json(indent=2) + "\n", encoding="utf-8")


def _load_weights(network: NetworkT, directory: Path) -> NetworkT:
    path, header = directory / WEIGHTS_FILE, read_header(directory)
    try:
        weights = migrate_weights(load_file(path), header.architecture, header.version)
        network.load_state_dict(weights)
    except (OSError, SafetensorError, RuntimeError) as error:
        reason = " ".join(str(error).split())
        raise PerceptionError(
            f"{path} is missing, damaged or from another model ({reason}). "
            "Copy the whole directory again, or train again."
        ) from error
    if not all(tensor.isfinite().all() for tensor in weights.values()):
        raise PerceptionError(f"{path} holds NaN or infinity. Train the model again.")
    return network.requires_grad_(False).eval()
