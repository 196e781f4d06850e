import json

import numpy as np
import pytest
import torch
from benchmarks.droid import write_bag

from perception.cli.main import main
from perception.config.rig import load_rig
from perception.datasets import feature_cache
from perception.datasets.factory import open_episodes
from perception.datasets.feature_cache import cache_features, create_feature_jobs
from perception.datasets.goal_images import load_goal_image, save_goal_image
from perception.datasets.recording import Recording, find_bags
from perception.engines.runtime import choose_runtime
from perception.errors import PerceptionError
from perception.policies.mpc.model import WorldModel
from perception.policies.mpc.planner import Planner
from perception.policies.mpc.training.dataset import PlayDataset
from perception.sim.collect import DemonstrationStyle, collect_demonstrations
from perception.sim.episode import EpisodeConfig, SimEpisode
from support.data import ROOT, get_external_data_path


def collect_play_bag(seed, output_directory):
    config, style = EpisodeConfig("play", "unseen"), DemonstrationStyle(rate=5)
    collect_demonstrations(config, range(seed, seed + 1), output_directory, style)
    return find_bags([output_directory])[0]


@pytest.fixture(scope="module")
def play_bag(tmp_path_factory):
    return collect_play_bag(7000, tmp_path_factory.mktemp("play"))


@pytest.fixture(autouse=True)
def _single_augmented_copy(monkeypatch):
    monkeypatch.setattr(feature_cache, "_MAX_COPIES", 1)


def compute_prediction_scores(bag, model, output_directory):
    assert main(["replay", str(bag), "--model", str(model), "--out", str(output_directory)]) == 0
    assert "Future-state retrieval" in (output_directory / "report.html").read_text()
    return json.loads((output_directory / "summary.json").read_text())["bags"][0]["foresight"]


def test_track_labels_locate_objects_from_depth(play_bag, world_model):
    config = world_model.config
    (job,) = create_feature_jobs(
        open_episodes([play_bag]), config.encoder, config.memory, config.channels
    )
    (episode,) = PlayDataset([cache_features(job)], torch.device("cpu")).episodes
    world = SimEpisode(EpisodeConfig("play", "unseen"), 7000).task.world
    expected_positions = world.data.xpos[list(world.free_bodies.values()), :2]
    initial_positions = episode.tracks.positions[0, :, :2]
    errors = np.nanmin(
        np.linalg.norm(expected_positions[:, None] - initial_positions, axis=2), axis=1
    )
    assert np.median(errors) < 0.008
    assert np.nanmax(np.abs(episode.tracks.positions - episode.tracks.positions[0])) > 0.05


def test_bundled_world_model_beats_action_blind_and_chance_baselines(play_bag, tmp_path):
    scores = compute_prediction_scores(play_bag, ROOT / "models/planner", tmp_path)
    for metric in (scores["retrieval"], scores["matching"]):
        assert metric["model"] > 2 * max(metric["blind"], metric["chance"])


def test_world_model_trained_on_one_bag_beats_baselines_on_another(play_bag, tmp_path):
    model_path = tmp_path / "model"
    assert main(["train", "planner", str(play_bag), "--steps", "60", "--out", str(model_path)]) == 0
    model = WorldModel.load(model_path)
    assert model.config.has_depth
    assert 0.008 < model.network.bounds[0, 0] < 0.03
    validation_bag = collect_play_bag(7001, tmp_path / "validation")
    matching = compute_prediction_scores(validation_bag, model_path, tmp_path / "report")[
        "matching"
    ]
    assert matching["model"] > 2 * max(matching["blind"], matching["chance"])


def test_train_planner_without_depth_supports_scoring_but_not_planning(tmp_path):
    write_bag(get_external_data_path("droid"), "train", "0", bag := tmp_path / "bag", cameras=1)
    assert main(["train", "planner", str(bag), "--steps", "200", "--out", str(tmp_path / "m")]) == 0
    matching = compute_prediction_scores(bag, tmp_path / "m", tmp_path / "report")["matching"]
    assert matching["model"] > matching["chance"]
    with pytest.raises(PerceptionError, match="without depth"):
        Planner(WorldModel.load(tmp_path / "m"), 1, choose_runtime(), load_rig().workspace)


def test_goal_image_round_trips_without_robot_state(play_bag, tmp_path):
    observations = list(Recording(play_bag))
    assert load_goal_image(str(play_bag))["front"].stamp_ns == observations[-1].stamp_ns
    assert main(["goal", f"{play_bag}@2.0", "--out", str(tmp_path / "goal")]) == 0
    saved = load_goal_image(str(tmp_path / "goal"))["front"]
    recorded = observations[10].frames[0]
    assert (saved.joints, saved.intrinsics) == (None, recorded.intrinsics)
    for name in ("color", "depth", "pose"):
        np.testing.assert_allclose(getattr(saved, name), getattr(recorded, name), atol=1e-9)
    with pytest.raises(PerceptionError, match="not empty"):
        save_goal_image({"front": recorded}, tmp_path / "goal")
    with pytest.raises(PerceptionError, match="lasts only"):
        load_goal_image(f"{play_bag}@99")
    (tmp_path / "goal/depth_0.png").write_bytes(b"")
    with pytest.raises(PerceptionError, match="is no 640×480 image"):
        load_goal_image(str(tmp_path / "goal"))
