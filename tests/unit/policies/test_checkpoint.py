"""Migrating, saving and loading stored models."""

import json

import pytest
import torch
from safetensors.torch import load_file

from perception.policies.factory import load_model
from perception.policies.migrations import migrate_weights
from support.data import ROOT


def assert_equal_weights(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "old_key", "new_key"),
    [
        ("policy", "reader.places", "instruction_parser.step_queries"),
        ("policy", "pilot.steer.0.weight", "action_head.motion_head.0.weight"),
        ("policy", "spotter.mixers.1.mix.0.bias", "keypoint_detector.mixers.1.mlp.0.bias"),
        ("planner", "cape.places", "cape.position_embedding"),
        ("planner", "cape.empty", "cape.empty_query"),
        ("planner", "finder.table", "object_detector.table"),
    ],
)
def test_load_model_renames_released_weight_keys(kind, old_key, new_key):
    stored = load_file(ROOT / f"models/{kind}/weights.safetensors")
    loaded = load_model(None, kind).network.state_dict()
    assert len(loaded) == len(stored)
    assert_equal_weights(loaded[new_key], stored[old_key])


@pytest.mark.parametrize(("architecture", "version"), [("waypoint", 3), ("mpc", 2), ("toy", 1)])
def test_migrate_weights_keeps_keys_of_other_formats(architecture, version):
    weights = {"reader.places": 1, "finder.share": 2}
    assert migrate_weights(weights, architecture, version) == weights


@pytest.mark.parametrize(("kind", "version"), [("policy", 3), ("planner", 2)])
def test_save_writes_current_format_that_loads_unchanged(kind, version, tmp_path):
    model = load_model(None, kind)
    model.save(tmp_path)
    assert json.loads((tmp_path / "model.json").read_text())["version"] == version
    assert_equal_weights(load_file(tmp_path / "weights.safetensors"), model.network.state_dict())
    loaded = load_model(tmp_path, kind)
    assert loaded.config == model.config
    assert_equal_weights(loaded.network.state_dict(), model.network.state_dict())
