import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from perception.cli.main import main
from perception.datasets import feature_cache
from perception.datasets.factory import open_episodes
from perception.datasets.in_memory_source import InMemorySource
from perception.engines.runtime import choose_runtime
from perception.errors import PerceptionError
from perception.evaluation.closed_loop import run_closed_loop
from perception.policies.dense.model import DenseModel
from perception.policies.dense.training.objective import DenseObjective
from perception.policies.dense.training.train import train_policy
from perception.policies.factory import get_architecture
from perception.policies.hold import HoldReason
from perception.policies.pipeline import create_pipeline
from perception.sim.episode import EpisodeConfig, SimEpisode
from perception.training import trainer
from perception.training.config import TrainConfig


@pytest.fixture(scope="module")
def episodes(demonstrations, tmp_path_factory):
    directory = tmp_path_factory.mktemp("features")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(feature_cache, "get_cache_directory", lambda name: directory)
        patch.setattr(feature_cache, "_MAX_COPIES", 1)
        patch.setattr(feature_cache, "_VALIDATION_INTERVAL", 3)
        yield open_episodes([demonstrations])


@pytest.fixture(scope="module")
def model_directory(episodes, demonstrations, tmp_path_factory):
    directory = tmp_path_factory.mktemp("dense")
    command = f"train policy {demonstrations} --architecture dense --steps 150 --out {directory}"
    assert main(command.split()) == 0
    return directory


@pytest.fixture
def pipeline(model_directory):
    return create_pipeline(DenseModel.load(model_directory), 1, choose_runtime("pytorch"))


def read_observations(episode):
    return list(episode.open_reader().observations)


def test_training_reports_errors_for_each_phase(model_directory):
    summary = json.loads((model_directory / "training.json").read_text())
    assert summary["held_back"] == ["place_007002"]
    assert list(summary["phases"])[:2] == ["approach", "grasped"]
    assert summary["phases"]["approach"]["keyframe_mm"] > 0


def test_policy_trained_from_scratch_succeeds_in_closed_loop(pipeline):
    """On a training layout: two demonstrations test the losses, but not generalisation."""
    assert run_closed_loop(SimEpisode(EpisodeConfig("place", "unseen"), 7000), pipeline) is None


def test_policy_holds_without_depth(pipeline, episodes):
    observation = read_observations(episodes[0])[0]
    assert len(pipeline(observation).times)
    pipeline.reset()
    frames = tuple(replace(frame, depth=None) for frame in observation.frames)
    assert len(pipeline(replace(observation, frames=frames)).times) == 0
    assert pipeline.policy.hold_reason == HoldReason.UNFAMILIAR_SCENE


def test_policy_reports_carrying_and_then_done(pipeline, episodes):
    states = []
    for observation in read_observations(episodes[0]):
        pipeline(observation)
        states.append((pipeline.policy.is_carrying, pipeline.policy.hold_reason))
    assert (states[0], states[-1]) == ((False, None), (False, HoldReason.DONE))
    assert states.count((True, None)) > 10


def test_openvino_agrees_with_pytorch_for_two_cameras(model_directory, episodes):
    model, runtimes = DenseModel.load(model_directory), map(choose_runtime, ("pytorch", "openvino"))
    reference, optimized = (create_pipeline(model, 2, runtime) for runtime in runtimes)
    assert optimized.policy.engine.name.startswith("openvino")
    for observation in read_observations(episodes[0])[:8]:
        tokens = reference.vision(replace(observation, frames=observation.frames * 2))
        expected = reference.policy(tokens).poses
        assert len(expected)
        np.testing.assert_allclose(optimized.policy(tokens).poses, expected, atol=0.003)


def test_resumed_training_gives_same_weights(episodes, tmp_path, monkeypatch):
    config, directories = TrainConfig(steps=4), [tmp_path / "whole", tmp_path / "resumed"]
    for directory in directories:
        directory.mkdir()
    train_policy(episodes, config, directories[0])
    calls, original = [], DenseObjective.forward

    def fail_once(self, rng):
        calls.append(1)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return original(self, rng)

    monkeypatch.setattr(trainer, "_CHECKPOINT_PERIOD", 0)
    monkeypatch.setattr(DenseObjective, "forward", fail_once)
    with pytest.raises(KeyboardInterrupt):
        train_policy(episodes, config, directories[1])
    summary = train_policy(episodes, config, directories[1])
    assert len(calls) == config.steps + 1
    assert summary["failures"]
    torch.testing.assert_close(*(DenseModel.load(x).network.state_dict() for x in directories))


def copy_episode(episode, make_frames, **labels):
    """Every eighth observation, with `make_frames` applied to its one frame."""
    reader = episode.open_reader()
    observations = [replace(x, frames=make_frames(*x.frames)) for x in reader.observations][::8]
    return InMemorySource(episode.name, observations, replace(reader.read_labels(), **labels))


def test_episode_without_depth_trains_on_camera_rays(episodes, tmp_path):
    source = copy_episode(episodes[0], lambda frame: (replace(frame, depth=None),))
    train_policy([source], TrainConfig(steps=3), tmp_path)
    model = DenseModel.load(tmp_path)
    assert model.config.encoder.points == "rays"
    pipeline = create_pipeline(model, 1, choose_runtime("pytorch"))
    assert pipeline.vision(source.observations[0]).valid.all()


def test_fine_tuning_mixes_camera_counts_and_instructions(
    episodes, model_directory, tmp_path, monkeypatch
):
    monkeypatch.setattr(feature_cache, "choose_runtime", lambda: choose_runtime("pytorch"))
    sentences = "tidy the desk", "load the tray"
    sources = [
        copy_episode(episodes[0], lambda frame: (frame,), instructions=sentences[:1]),
        copy_episode(episodes[1], lambda frame: (frame, frame), instructions=sentences[1:]),
    ]
    train_policy(sources, TrainConfig(steps=3, pretrained_path=model_directory), tmp_path)
    policy = create_pipeline(DenseModel.load(tmp_path), 1, choose_runtime("pytorch")).policy
    first, second = (policy.read_instruction(f"please {text}").encoding[1] for text in sentences)
    assert not torch.allclose(first, second)
    policy.set_instruction("load the desk")
    assert policy.refusal


def test_fine_tuning_keeps_other_tasks_exactly(episodes, model_directory, pipeline, tmp_path):
    source = copy_episode(
        episodes[1],
        lambda frame: (frame,),
        instructions=("load the tray",),
        correction_spans=((1.0, 3.0),),
    )
    for initial, name in ((model_directory, "first"), (tmp_path / "first", "second")):
        train_policy([source], TrainConfig(steps=3, pretrained_path=initial), tmp_path / name)
    model = DenseModel.load(tmp_path / "second")
    assert len(model.list_generations()) == 2
    observation, old_task = read_observations(episodes[0])[0], pipeline.policy.task
    expected = pipeline(observation).poses
    fine_tuned = create_pipeline(model, 1, choose_runtime("pytorch"), old_task)
    assert len(expected)
    np.testing.assert_array_equal(fine_tuned(observation).poses, expected)
    assert model.config.default_instruction is None
    fine_tuned.policy.set_instruction("load the sink")
    assert "never learnt 'sink' in" in str(fine_tuned.policy.refusal)
    fine_tuned.policy.set_instruction("load the tray")
    fine_tuned.reset()
    assert not np.array_equal(fine_tuned(observation).poses, expected)


def test_fine_tuning_labels_episodes_with_models_only_instruction(
    episodes, model_directory, tmp_path
):
    source = copy_episode(episodes[1], lambda frame: (frame,), instructions=())
    train_policy([source], TrainConfig(steps=1, pretrained_path=model_directory), tmp_path)
    expected = DenseModel.load(model_directory).config.default_instruction
    assert expected
    assert DenseModel.load(tmp_path).config.default_instruction == expected


def test_intermediate_commanded_widths_are_followed(episodes, pipeline, tmp_path):
    commanded = episodes[0].open_reader().read_labels().commanded_trajectory
    commanded = replace(commanded, widths=commanded.widths.clip(max=0.055))
    source = copy_episode(episodes[0], lambda frame: (frame,), commanded_trajectory=commanded)
    train_policy([source], TrainConfig(steps=3), tmp_path)
    continuous = create_pipeline(DenseModel.load(tmp_path), 1, choose_runtime("pytorch"))
    assert continuous(source.observations[0]).is_width_continuous
    assert not pipeline(source.observations[0]).is_width_continuous


def test_waypoint_trainer_refuses_corrections(episodes, tmp_path):
    source = copy_episode(episodes[0], lambda frame: (frame,), correction_spans=((1.0, 3.0),))
    with pytest.raises(PerceptionError, match="only `--architecture dense` learns"):
        get_architecture("waypoint").import_trainer()([source], TrainConfig(steps=3), tmp_path)
