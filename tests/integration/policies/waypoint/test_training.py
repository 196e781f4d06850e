import shutil
from dataclasses import replace

import pytest
import torch

from perception.datasets import feature_cache
from perception.datasets.factory import open_episodes
from perception.datasets.recording import find_bags
from perception.errors import PerceptionError
from perception.evaluation.closed_loop import EvalConfig, run_episode
from perception.policies.waypoint.model import WaypointModel
from perception.policies.waypoint.training.keypoint_loss import KeypointLoss
from perception.policies.waypoint.training.train import (
    collect_examples,
    make_policy_config,
    train_policy,
)
from perception.sim.episode import EpisodeConfig
from perception.training import trainer
from perception.training.config import TrainConfig
from support.data import ROOT, get_external_data_path

TRAIN_CONFIG = TrainConfig(steps=150, from_scratch=True)


@pytest.fixture(scope="module")
def episodes(demonstrations, tmp_path_factory):
    """Bare storage files, so that nothing but the messages can be learnt from."""
    directory = tmp_path_factory.mktemp("plain")
    bags = [shutil.copy(next(bag.glob("*.mcap")), directory) for bag in find_bags([demonstrations])]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(feature_cache, "get_cache_directory", lambda name: directory)
        patch.setattr(feature_cache, "_MAX_COPIES", 1)
        patch.setattr(feature_cache, "_VALIDATION_INTERVAL", 3)
        yield open_episodes(directory / bag for bag in bags)


@pytest.fixture(scope="module")
def trained(episodes, tmp_path_factory):
    out = tmp_path_factory.mktemp("model")
    return out, train_policy(episodes, TRAIN_CONFIG, out)


def test_train_policy_saves_complete_model_and_holds_out_episodes(trained):
    out, summary = trained
    config = WaypointModel.load(out).config
    assert config.waypoints == 2
    assert config.language.example == "put the red cube in the tray"
    assert config.encoder.digest
    assert (summary["episodes"], summary["held_back"]) == (2, ["place_007002.mcap"])
    assert {file.name for file in out.iterdir()} == {
        "model.json",
        "weights.safetensors",
        "training.json",
    }


def test_policy_trained_from_scratch_succeeds_in_closed_loop(trained):
    """On a training layout: two demonstrations test the losses, but not generalisation."""
    config = EvalConfig(EpisodeConfig("place", "unseen"), trained[0], "pytorch")
    assert run_episode(config, seed=7000) is None


def test_make_policy_config_stores_each_training_sentence(episodes, tmp_path):
    config, (example, _), _, _ = collect_examples(episodes, TRAIN_CONFIG, tmp_path, overwrite=False)
    assert config.language.instructions == ()
    sentences = ("pour the water", "turn the knob left", "pour the water")
    examples = [example._replace(instruction=sentence) for sentence in sentences]
    fields = config.model_dump(include={"encoder", "channels", "memory"})
    config = make_policy_config(examples, [], config.language, **fields)
    assert config.language.instructions == sentences


@pytest.mark.usefixtures("reduced_sample_counts")
def test_train_policy_resumes_from_cache_with_same_result(episodes, tmp_path, monkeypatch):
    config, directories = replace(TRAIN_CONFIG, steps=8), [tmp_path / "whole", tmp_path / "resumed"]
    train_policy(episodes, config, directories[0])
    calls, original = [], KeypointLoss.__call__

    def fail_once(self, rng):
        calls.append(1)
        if len(calls) == 5:
            raise KeyboardInterrupt
        return original(self, rng)

    monkeypatch.setattr(trainer, "_CHECKPOINT_PERIOD", 0)
    monkeypatch.setattr(KeypointLoss, "__call__", fail_once)
    monkeypatch.setattr(
        feature_cache, "_encode_episode", lambda *_: pytest.fail("the features were cached")
    )
    with pytest.raises(KeyboardInterrupt):
        train_policy(episodes, config, directories[1])
    train_policy(episodes, config, directories[1])
    assert len(calls) == config.steps + 1
    torch.testing.assert_close(
        *(WaypointModel.load(out).network.state_dict() for out in directories)
    )


def test_train_policy_requires_overwrite_for_existing_model(episodes, trained):
    with pytest.raises(PerceptionError, match="--overwrite"):
        train_policy(episodes, TRAIN_CONFIG, trained[0])


@pytest.mark.parametrize(
    "start", [{"pretrained_path": ROOT / "models/policy"}, {"from_scratch": False}]
)
@pytest.mark.usefixtures("reduced_sample_counts")
def test_fine_tuning_starts_from_pretrained_weights(episodes, trained, tmp_path, start):
    tuning = replace(TRAIN_CONFIG, **start, steps=10, instruction="tidy up")
    error = train_policy(episodes, tuning, tmp_path)["waypoint_error_mm"]["p50"]
    assert error < min(12, trained[1]["waypoint_error_mm"]["p50"])
    assert WaypointModel.load(tmp_path).config.language.example == "tidy up"


def test_train_policy_rejects_bags_without_motion(episodes, tmp_path):
    with pytest.raises(PerceptionError, match="never moves"):
        train_policy(open_episodes([get_external_data_path("shelf_bag")]), TRAIN_CONFIG, tmp_path)
