import json

import numpy as np
import pytest
import torch

from perception.cli.main import main
from perception.datasets import feature_cache
from perception.datasets.factory import open_episodes
from perception.policies.language.sentence_encoder import SentenceEncoder
from perception.policies.waypoint.hop import pretrain as hop
from perception.policies.waypoint.hop.fusion import FusionNetwork
from perception.policies.waypoint.hop.pretext_tasks import TASK_WEIGHTS, PretextTasks
from perception.policies.waypoint.model import WaypointModel
from perception.policies.waypoint.network import PolicyNetwork
from perception.policies.waypoint.training import instruction_loss
from perception.policies.waypoint.training.train import collect_examples
from perception.policies.waypoint.training.views import ViewDataset
from perception.training.config import TrainConfig

SENTENCES = ["put the red cube in the tray", "open the drawer"]


@pytest.fixture(scope="module", autouse=True)
def _reduced_training_settings(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        directory = tmp_path_factory.mktemp("features")
        patch.setattr(feature_cache, "get_cache_directory", lambda name: directory)
        patch.setattr(feature_cache, "_MAX_COPIES", 1)
        patch.setattr(feature_cache, "_VALIDATION_INTERVAL", 3)
        patch.setattr(instruction_loss, "_NEGATIVE_COUNT", 4)
        patch.setattr(hop, "_EVALUATION_BATCH_COUNT", 3)
        yield


@pytest.fixture(scope="module")
def hop_components(demonstrations, tmp_path_factory):
    config, examples, *_ = collect_examples(
        open_episodes([demonstrations]), TrainConfig(), tmp_path_factory.mktemp("x"), False
    )
    examples = [
        example._replace(instruction=text)
        for example, text in zip(examples, SENTENCES, strict=True)
    ]
    word_ids = SentenceEncoder(config.language).tokenize([" ".join(SENTENCES)])[0][0, 1:-1].unique()
    views = ViewDataset(examples, config.waypoints, torch.device("cpu"))
    network = FusionNetwork(PolicyNetwork(config), config, len(word_ids)).eval()
    return views, network, PretextTasks(views, config, network, word_ids)


def compute_task_loss(pretext_tasks, name):
    rng = np.random.default_rng(0)
    return pretext_tasks.get_available_tasks()[name](pretext_tasks.sample_batch(rng), rng).loss


@pytest.mark.parametrize("name", TASK_WEIGHTS)
def test_pretext_task_trains_trunk_and_ordering_tasks_ignore_ages(hop_components, name):
    _, network, pretext_tasks = hop_components
    network.zero_grad()
    compute_task_loss(pretext_tasks, name).backward()
    assert network.keypoint_detector.embed_features.weight.grad.abs().sum() > 0
    assert network.instruction_parser.to_counters.weight.grad.abs().sum() > 0
    assert (network.embed_age.weight.grad is None) == (name in ("tom", "gom"))


def test_causal_fusion_ignores_future_frames(hop_components):
    views, network, pretext_tasks = hop_components
    with torch.no_grad():
        batch = pretext_tasks.sample_batch(np.random.default_rng(0))
        modified_frames = torch.cat([batch.frames[:, :-1], batch.frames[:, :1]], dim=1)
        original, modified = (
            network(batch.instruction, x, batch.ages, causal=True)[1]
            for x in (batch.frames, modified_frames)
        )
    torch.testing.assert_close(original[:, :-1], modified[:, :-1])
    assert not torch.allclose(original[:, -1], modified[:, -1])
    assert (np.diff(views.times[batch.rows]) > 0).all()


@pytest.mark.usefixtures("reduced_sample_counts")
def test_pretrained_trunk_learns_is_rejected_by_up_and_fine_tunes(
    demonstrations, tmp_path, capsys, caplog
):
    trunk, model = tmp_path / "trunk", tmp_path / "model"
    assert (
        main(f"pretrain hop {demonstrations} --steps 40 --tasks aph tim --out {trunk}".split()) == 0
    )
    assert "Skipping tasks tim" in caplog.text
    score = json.loads((trunk / "training.json").read_text())["per_cent_right"]["aph"]
    assert score["with_hand"] > 2 * score["chance"]

    assert main(["up", "--model", str(trunk)]) == 1
    assert "train policy --from" in capsys.readouterr().err
    assert (
        main(f"train policy {demonstrations} --from {trunk} --steps 2 --out {model}".split()) == 0
    )
    initial_weights, final_weights = (
        x.network.keypoint_detector.to_cells.weight
        for x in (WaypointModel.load(trunk, "trunk"), WaypointModel.load(model))
    )
    assert 0 < (final_weights - initial_weights).abs().max() < 0.01
