"""The shipped model bundled with its encoder's weights, for a GPU machine with no network."""

import shutil
from pathlib import Path

from safetensors.torch import save_file

from perception.policies.mpc.model import WorldModel
from perception.policies.waypoint.model import WaypointModel
from perception.utils.hub import fetch_file, read_weights

BUNDLE_DIRECTORY = Path("build/gpu-kit")


def load_model():
    return WaypointModel.load(
        BUNDLE_DIRECTORY / "model" if (BUNDLE_DIRECTORY / "model").exists() else None
    )


def load_world_model():
    """Both shipped models use the same encoder."""
    world_model = WorldModel.load()
    config = world_model.config.model_copy(update={"encoder": load_model().config.encoder})
    return WorldModel(config, world_model.network)


def write_bundle():
    model, backbone = WaypointModel.load(), BUNDLE_DIRECTORY / "backbone"
    encoder = model.config.encoder
    backbone.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(fetch_file(encoder.backbone, "config.json"), backbone / "config.json")
    weights = read_weights(encoder.backbone, encoder.blocks)
    save_file(weights, backbone / "model.safetensors")
    local_encoder = encoder.model_copy(update={"backbone": str(backbone)})
    WaypointModel(model.config.model_copy(update={"encoder": local_encoder}), model.network).save(
        BUNDLE_DIRECTORY / "model"
    )


if __name__ == "__main__":
    write_bundle()
