"""Every format that version 0.1.0 wrote still loads completely, and gives the same outputs."""

import json

import pytest
import torch
import yaml
from safetensors.torch import load_file

from perception.api import Pipeline
from perception.cli.main import main
from perception.config.rig import load_rig
from perception.datasets.goal_images import load_goal_image
from perception.datasets.recording import Recording
from perception.policies.mpc.model import WorldModel
from perception.policies.waypoint.model import WaypointModel
from support.release import (
    BAG,
    FIXTURES,
    INSTRUCTION,
    assert_matches_release,
    compute_bag_outputs,
    compute_encoder_outputs,
    compute_image_summary,
    compute_planner_outputs,
    compute_policy_outputs,
    extract_model,
)

MODEL_LOADERS = {
    "policy": WaypointModel.load,
    "trunk": lambda directory: WaypointModel.load(directory, "trunk"),
    "planner": WorldModel.load,
}


def index_by_content(state_dict):
    """Keys may be migrated, so tensors are identified by their shapes and values."""
    return {(x.shape, x.numpy().tobytes()): key for key, x in state_dict.items()}


def assert_contains(actual, expected, path=""):
    """Later versions may add keys with defaults, but must keep each stored value."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            if key != "version":
                assert key in actual, f"{path}/{key}"
                assert_contains(actual[key], value, f"{path}/{key}")
    else:
        assert actual == expected, path


@pytest.mark.parametrize("kind", MODEL_LOADERS)
def test_model_loads_every_stored_tensor_and_setting(kind, tmp_path):
    directory = extract_model(kind, tmp_path)
    stored = load_file(directory / "weights.safetensors")
    stored_config = json.loads((directory / "model.json").read_text())
    expected = index_by_content(stored)
    assert len(expected) == len(stored), "the fixture's tensors must all differ"

    model = MODEL_LOADERS[kind](directory)
    loaded = index_by_content(model.network.state_dict())
    assert [key for content, key in expected.items() if content not in loaded] == []
    assert_contains(model.config.model_dump(mode="json"), stored_config)


@pytest.mark.parametrize(
    ("kind", "compute_outputs"),
    [
        ("policy", compute_policy_outputs),
        ("planner", compute_planner_outputs),
        ("encoder", compute_encoder_outputs),
    ],
)
def test_model_matches_release_outputs(kind, compute_outputs, tmp_path):
    assert_matches_release(compute_outputs(extract_model(kind, tmp_path)), kind)


def test_trunk_and_policy_keys_migrate_identically(tmp_path):
    """A trunk has no outputs to compare, so the policy's outputs verify its key mapping."""
    mappings = []
    for kind in ("policy", "trunk"):
        directory = extract_model(kind, tmp_path)
        stored = index_by_content(load_file(directory / "weights.safetensors"))
        loaded = index_by_content(MODEL_LOADERS[kind](directory).network.state_dict())
        mappings.append({key: loaded[content] for content, key in stored.items()})
    assert mappings[0] == mappings[1]


@pytest.mark.usefixtures("reduced_sample_counts")
def test_trunk_initializes_policy_training(tmp_path):
    trunk_directory, output_directory = extract_model("trunk", tmp_path), tmp_path / "policy"
    command = f"train policy {BAG} --from {trunk_directory} --steps 1 --seed 1"
    assert main([*command.split(), "--out", str(output_directory)]) == 0
    initial = dict(MODEL_LOADERS["trunk"](trunk_directory).network.named_parameters())
    trained = dict(WaypointModel.load(output_directory).network.named_parameters())
    torch.testing.assert_close(trained, initial, rtol=0, atol=0.03)
    assert Pipeline(output_directory, engine="pytorch").instruct(INSTRUCTION)


@pytest.mark.parametrize("path", [FIXTURES / "rig.yaml", BAG / "rig.yaml"], ids=["real", "sim"])
def test_rig_loads_every_stored_value(path):
    assert_contains(load_rig(path).model_dump(mode="json"), yaml.safe_load(path.read_text()))


def test_goal_loads_images_and_calibration():
    frames = load_goal_image(str(FIXTURES / "goal"))
    assert list(frames) == ["front"]
    assert_matches_release(compute_image_summary(frames["front"]), "goal")


def test_bag_yields_every_frame_and_instruction():
    recording = Recording(BAG)
    assert_matches_release(compute_bag_outputs(recording), "bag")
    assert recording.instruction == INSTRUCTION
    assert not recording.error_counts
