"""Encoders at equal budgets: with a small MLP policy, in `track`, and in the memory bank."""

import json
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import torch
from scipy.spatial.distance import cdist

from benchmarks.meta_world.conversions import ACTION_REPEAT
from benchmarks.meta_world.demonstrations import list_demonstrations
from benchmarks.meta_world.evaluation import FIRST_EVALUATION_SEED, run_episode
from benchmarks.meta_world.flat import FLAT_STEPS, FlatPolicy
from benchmarks.pretraining.corpus import collect_cached, collect_corpus
from benchmarks.tables import print_table
from perception.datasets.recording import Recording
from perception.engines.runtime import choose_runtime
from perception.evaluation.track import TrackingConfig, track_labels
from perception.sim.episode import EpisodeConfig
from perception.training.config import TrainConfig
from perception.training.tobo.bottleneck import TokenBottleneck
from perception.training.tobo.presets import PRESETS
from perception.training.tobo.pretrain import pretrain_tobo
from perception.training.trainer import Trainer
from perception.types import DEFAULT_STEP_SECONDS
from perception.utils.files import write_json
from perception.utils.parallel import parallel_map
from perception.vision.backbone import resolve_encoder_config
from perception.vision.config import MemoryConfig
from perception.vision.pipeline import VisionPipeline

STEPS, EPISODE_COUNT = 2000, 20
MAX_EPISODE_STEPS = 210  # Meta-World's experts take under 150
TASKS = ("assembly", "bin-picking")  # the two that proprioception alone does not nearly solve
PRESET = PRESETS["cpu"]


class MaskedAutoencoder(TokenBottleneck):
    """Masked autoencoding: the same networks, loss and images, but with no frame pairs."""

    def forward(self, reference, target, mask_ratio):
        images = torch.cat([reference, target])
        visible, masked = self.sample_mask(len(images), mask_ratio)
        hints = self.encode_hints(images, visible)
        return self.compute_distance(
            self.decode_patches(hints[:, 0], hints, visible, masked), images, masked
        ).mean()


PRETRAINED_ENCODERS = {
    "mae-0.75": (MaskedAutoencoder, 0.75),
    **{f"tobo-{mask_ratio}": (TokenBottleneck, mask_ratio) for mask_ratio in (0.5, 0.75, 0.9)},
}
FROZEN_ENCODERS = {"untouched": {"blocks": 2}, "untouched, 12 blocks": {"blocks": 12}}


def compare_encoders(directory, tracking_data):
    bags = collect_corpus(directory)
    parallel_map(partial(_record_demonstrations, directory), TASKS, "Meta-World", 1)
    validation_bags = collect_cached(
        directory / "unseen", EpisodeConfig("place", "unseen", "seen"), range(36_000, 36_012), 10
    )
    video_paths = [*bags, *(directory / task for task in TASKS)]
    parallel_map(
        partial(_pretrain_encoder, directory, video_paths, validation_bags),
        list(PRETRAINED_ENCODERS),
        "pre-training",
        1,
    )
    rows = [
        [name, *json.loads((directory / name / "training.json").read_text())["distance"].values()]
        for name in PRETRAINED_ENCODERS
        if name.startswith("tobo")
    ]
    print_table(
        "Cosine distance on held-back clips",
        ["", "Own token", "Other token", "Own is better"],
        _format_rows(rows),
    )
    rows = parallel_map(
        partial(_evaluate_encoder, directory, validation_bags, tracking_data),
        [*FROZEN_ENCODERS, *PRETRAINED_ENCODERS][::-1],
        "",
        1,
    )
    header = ["", *(f"{task}, of {EPISODE_COUNT}" for task in TASKS), "Mean IoU", "Bank's gap, mm"]
    patch_error = _compute_memory_coverage_error(
        resolve_encoder_config({}, grid=PRESET.grid), validation_bags
    )
    print_table(
        "Encoders",
        header,
        _format_rows([*rows[::-1], ["untouched, by patches", "", "", "", patch_error]]),
    )


def _format_rows(rows):
    return [list(map(str, row)) for row in rows]


def _record_demonstrations(directory, name):
    """Writes them as videos, which are the only input to pre-training."""
    (directory / name).mkdir(exist_ok=True)
    for index, demonstration in enumerate(list_demonstrations(name)):
        reader = replace(demonstration, frame_interval=ACTION_REPEAT).open_reader()
        images = [observation.frames[0].color for observation in reader.observations]
        codec, size = cv2.VideoWriter.fourcc(*"mp4v"), images[0].shape[1::-1]
        video = cv2.VideoWriter(
            str(directory / name / f"{index}.mp4"), codec, 1 / DEFAULT_STEP_SECONDS, size
        )
        for image in images:
            video.write(cv2.cvtColor(image, cv2.COLOR_RGB2BGR))
        video.release()


def _pretrain_encoder(directory, video_paths, validation_bags, name):
    if not (directory / name / "training.json").exists():
        method, mask_ratio = PRETRAINED_ENCODERS[name]
        train_config = TrainConfig(
            encoder=resolve_encoder_config({}, PRESET.encoder_settings, PRESET.grid),
            steps=STEPS,
        )
        pretrain_tobo(
            video_paths,
            train_config,
            replace(PRESET, mask_ratio=mask_ratio),
            directory / name,
            True,
            False,
            validation_bags,
            method,
        )


def _evaluate_encoder(directory, validation_bags, tracking_data, name):
    if not (row := directory / f"{name}.json").exists():
        tokens = FROZEN_ENCODERS.get(name) or {"backbone": str(directory / name)}
        encoder = resolve_encoder_config(tokens | {"descriptor": "token"}, grid=PRESET.grid)
        successes = [_evaluate_behavior_cloning(task, encoder) for task in TASKS]
        write_json(
            row,
            [
                name,
                *successes,
                tracking_data and _compute_tracking_iou(*tracking_data, tokens),
                _compute_memory_coverage_error(encoder, validation_bags),
            ],
        )
    return json.loads(row.read_text())


def _evaluate_behavior_cloning(name, encoder):
    with tempfile.TemporaryDirectory() as checkpoint_directory:
        trainer = Trainer(Path(checkpoint_directory), 0)
        policy = FlatPolicy(
            list_demonstrations(name), trainer, FLAT_STEPS, encoder, "pytorch", uses_depth=False
        )
    seeds = range(FIRST_EVALUATION_SEED, FIRST_EVALUATION_SEED + EPISODE_COUNT)
    return sum(run_episode(policy, name, seed, MAX_EPISODE_STEPS)["success"] for seed in seeds)


def _compute_tracking_iou(bag, masks, tokens):
    request = TrackingConfig(
        bag,
        mask=min(masks.glob("*.png")),
        truth_directory=masks,
        engine="pytorch",
        encoder_overrides=tokens,
    )
    with tempfile.TemporaryDirectory() as output_directory:
        return track_labels(request, Path(output_directory))["mean_iou"]


def _compute_memory_coverage_error(encoder, bags):
    """Mean distance in mm from past end-effector positions to the nearest one in the bank."""
    vision, distances = VisionPipeline(encoder, MemoryConfig(), 1, choose_runtime("pytorch")), []
    for bag in bags:
        vision.encoder.memory_bank.clear()
        path = {}
        for observation in Recording(bag):
            path[observation.stamp_ns] = observation.hand.pose[:3, 3]
            stamps = [*vision(observation).memory.past_stamps_ns.tolist(), observation.stamp_ns]
            distances.append(
                cdist(list(path.values()), [path[ns] for ns in stamps if ns in path]).min(1).mean()
            )
    return round(1000 * float(np.mean(distances)), 1)
