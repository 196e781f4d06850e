import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from perception.cli.main import main
from perception.datasets.video_sources import VideoSource, find_video_sources
from perception.engines.runtime import choose_runtime
from perception.errors import PerceptionError
from perception.policies.waypoint.model import WaypointModel
from perception.training import trainer
from perception.training.tobo import clips
from perception.training.tobo import pretrain as tobo
from perception.training.tobo.bottleneck import TokenBottleneck
from perception.training.tobo.presets import PRESETS
from perception.utils.hub import read_weights
from perception.vision.backbone import (
    POSITION_EMBEDDINGS_KEY,
    load_backbone,
    resolve_encoder_config,
    save_backbone,
)
from perception.vision.config import EncoderConfig, MemoryConfig
from perception.vision.pipeline import VisionPipeline
from perception.vision.samples import load_sample_observations
from support.videos import write_video

TINY_CONFIG = EncoderConfig(blocks=1, width=56, height=42)


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    directory = tmp_path_factory.mktemp("videos")
    for index in range(7):
        write_video(directory / f"{index}.mp4", scene=index)
    with pytest.MonkeyPatch.context() as patch:
        cache = tmp_path_factory.mktemp("clips")
        patch.setattr(clips, "get_cache_directory", lambda name: cache)
        yield directory


@pytest.fixture(scope="module")
def network():
    return TokenBottleneck(load_backbone(TINY_CONFIG)[0], TINY_CONFIG, 32, 1)


def run_pretraining(videos, output_directory, options=""):
    return main(
        f"pretrain tobo {videos} --out {output_directory} --blocks 1 --size 56 42 {options}".split()
    )


def test_pretrain_tobo_learns_scene_token_and_saves_loadable_encoder(videos, tmp_path):
    assert run_pretraining(videos, tmp_path, "--steps 60") == 0
    summary = json.loads((tmp_path / "training.json").read_text())
    assert summary["held_back"] == [str(videos / "5.mp4"), str(videos / "6.mp4")]
    assert summary["distance"]["own_token"] < 0.8 * summary["distance"]["other_token"]
    assert Image.open(tmp_path / "reconstructions.png").size == (5 * 58, 8 * 44)

    config = resolve_encoder_config({"backbone": str(tmp_path), "descriptor": "token"})
    assert (config.blocks, config.width) == (1, 224)
    observation = load_sample_observations(1)[0]
    actual, expected = (
        VisionPipeline(config, MemoryConfig(), 1, choose_runtime(engine))(
            observation
        ).memory.descriptor
        for engine in ("openvino", "pytorch")
    )
    assert actual.shape == (1, 384)
    assert torch.cosine_similarity(actual, expected) > 0.99


def test_interrupted_pretraining_resumes_to_same_weights(videos, tmp_path, monkeypatch):
    monkeypatch.setattr(tobo, "_EVALUATION_BATCH_COUNT", 1)
    assert run_pretraining(videos, tmp_path / "uninterrupted", "--steps 4 --afresh") == 0
    calls, original = [], TokenBottleneck.forward

    def interrupt_third_call(*arguments):
        calls.append(1)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return original(*arguments)

    monkeypatch.setattr(trainer, "_CHECKPOINT_PERIOD", 0)
    monkeypatch.setattr(TokenBottleneck, "forward", interrupt_third_call)
    assert [
        run_pretraining(videos, tmp_path / "resumed", "--steps 4 --afresh") for _ in range(2)
    ] == [130, 0]
    assert len(calls) == 5
    torch.testing.assert_close(
        *(read_weights(str(tmp_path / x), 1) for x in ("uninterrupted", "resumed"))
    )


def test_paper_preset_trains_one_step(videos, tmp_path, monkeypatch):
    monkeypatch.setitem(
        PRESETS, "paper", replace(PRESETS["paper"], batch_size=2, accumulation_steps=2)
    )
    for name in ("_EVALUATION_BATCH_COUNT", "_EVALUATION_BATCH_SIZE"):
        monkeypatch.setattr(tobo, name, 1)
    assert (
        main(f"pretrain tobo {videos} --out {tmp_path} --preset paper --steps 1 --blocks 1".split())
        == 0
    )
    config = resolve_encoder_config({"backbone": str(tmp_path)})
    assert (config.patch, config.width) == (16, 256)


def test_saved_backbone_matches_source_and_transformers(tmp_path):
    vit, config = load_backbone(TINY_CONFIG)
    save_backbone(vit, read_weights(config.backbone, 0)[POSITION_EMBEDDINGS_KEY][:, 1:], tmp_path)
    images = torch.randint(256, (1, 42, 56, 3), generator=torch.Generator().manual_seed(0))
    reloaded = load_backbone(TINY_CONFIG.model_copy(update={"backbone": str(tmp_path)}))[0]
    torch.testing.assert_close(reloaded(images), vit(images))
    pixels = ((images - vit.mean) / vit.std).permute(0, 3, 1, 2)
    expected = transformers.AutoModel.from_pretrained(tmp_path)(pixels).last_hidden_state
    torch.testing.assert_close(expected[:, 1:], vit(images)[0], atol=2e-3, rtol=1e-3)


@given(st.integers(0, 1000), st.floats(0.01, 0.99))
def test_masked_patches_do_not_leak_and_targets_reconstruct_image(network, seed, mask_ratio):
    torch.manual_seed(seed)
    images, (visible_indices, masked_indices) = (
        torch.rand(1, 42, 56, 3) * 255,
        network.sample_mask(1, mask_ratio),
    )
    assert sorted(torch.cat([visible_indices, masked_indices], 1)[0].tolist()) == list(range(12))
    with torch.no_grad():
        targets = network.compute_targets(images)[:, masked_indices[0]]
        blanked = network.reconstruct_images(images, masked_indices, 0 * targets)
        torch.testing.assert_close(
            network.encode_hints(blanked, visible_indices),
            network.encode_hints(images, visible_indices),
            atol=1e-2,
            rtol=0,
        )
        torch.testing.assert_close(
            network.reconstruct_images(blanked, masked_indices, 3 * targets),
            images,
            atol=0.01,
            rtol=0,
        )
        all_tokens = network.vit.norm(network.vit.encode_tokens(network.vit.embed_patches(images)))
        torch.testing.assert_close(
            network.encode_class_token(images), all_tokens[:, 0], atol=1e-4, rtol=0
        )


def test_sample_pairs_respects_order_and_max_gap(videos, tmp_path, monkeypatch):
    write_video(tmp_path / "slow.mp4", frame_count=16, rate=0.5)
    loaded_clips = clips.load_clips([VideoSource(tmp_path / "slow.mp4")], (8, 6))
    assert [len(clip.times) for clip in loaded_clips] == [10, 6]
    monkeypatch.setattr(clips.Clip, "read_image", lambda clip, index: clip.times[index])
    assert set(
        np.diff(clips.sample_pairs(loaded_clips * 50, np.random.default_rng(0))).ravel()
    ) == {2.0}


def test_video_discovery_finds_bag_topics_and_reports_invalid_input(
    videos, demonstrations, tmp_path, capsys
):
    assert [source.topic for source in find_video_sources([demonstrations])] == [
        "/sim/camera/color/image_raw/compressed"
    ] * 3
    (tmp_path / "broken.mp4").write_text("not a video")
    with pytest.raises(PerceptionError, match="missing or damaged"):
        list(VideoSource(tmp_path / "broken.mp4"))
    assert run_pretraining(videos / "0.mp4", tmp_path / "out") == 1
    assert "Too few video clips" in capsys.readouterr().err


def test_saved_model_includes_local_backbone(model, tmp_path):
    (source := tmp_path / "encoder").mkdir()
    save_backbone(load_backbone(TINY_CONFIG)[0], torch.zeros(1, 4, 384), source)
    vit, encoder = load_backbone(resolve_encoder_config({"backbone": str(source)}))
    replace(model, config=model.config.model_copy(update={"encoder": encoder})).save(tmp_path / "a")
    shutil.rmtree(source)
    moved = WaypointModel.load((tmp_path / "a").rename(tmp_path / "b"))
    torch.testing.assert_close(
        load_backbone(moved.config.encoder)[0].state_dict(), vit.state_dict()
    )
