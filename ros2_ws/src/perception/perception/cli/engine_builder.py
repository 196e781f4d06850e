"""Ahead-of-time engine builds for `perception build`."""

import shutil
from contextlib import ExitStack
from pathlib import Path

import torch

from perception.cli.outputs import make_conflict_error
from perception.engines.cache import is_cached_engine
from perception.engines.network import BuildError, Network
from perception.engines.runtime import choose_runtime
from perception.errors import PerceptionError
from perception.policies.config import PolicyConfig
from perception.policies.factory import get_policy_class, load_model
from perception.policies.language.sentence_encoder import SentenceEncoder
from perception.utils.files import write_atomically
from perception.utils.hub import fetch_file
from perception.vision.backbone import PREPROCESSOR_CONFIG_NAME
from perception.vision.encoder import build_encoder_network


def _create_networks(model_directory: Path | None, camera_count: int) -> list[Network]:
    model = load_model(model_directory)
    config = model.config
    # Only training reads the preprocessor config, but it too must work offline after a build.
    fetch_file(config.encoder.backbone, PREPROCESSOR_CONFIG_NAME)
    for language in config.list_languages() if isinstance(config, PolicyConfig) else ():
        if not language.only_example:
            SentenceEncoder(language)  # downloads it
    policy_networks = get_policy_class(model).build_networks(model, camera_count)
    return [build_encoder_network(config.encoder, camera_count), *policy_networks]


def build_engines(
    model_directory: Path | None, camera_count: int, engine: str, output_directory: Path | None
) -> list[str]:
    """Fill the engine cache, and return a status line for each network."""
    lines, copies = [], {}
    for network in _create_networks(model_directory, camera_count):
        if engine == "tensorrt" and not torch.cuda.is_available():
            from perception.engines.tensorrt import build_engine_file

            try:  # TensorRT-RTX builds without a GPU
                file: Path | None = build_engine_file(network, "fp16")
            except BuildError as error:
                raise PerceptionError(f"Cannot build the {network.name}. {error}.") from error
            status = "tensorrt fp16, not checked, since there is no GPU here"
        else:
            loaded = choose_runtime(engine).load(network)
            file, status = loaded.file, f"{loaded.name}, agrees with the reference"
        if output_directory and file:
            target = output_directory / (network.name + file.suffix)
            if target.exists() and not is_cached_engine(target):
                raise make_conflict_error(target, "build")
            copies[target] = file
            status += f": {target}"
        lines.append(f"{network.name}: {status}")
    with ExitStack() as stack:  # no target is replaced until every copy is complete
        for target, source in copies.items():
            shutil.copyfile(source, stack.enter_context(write_atomically(target, is_locked=True)))
    return lines
