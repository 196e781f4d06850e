"""`perception pretrain tobo`: trains an encoder on unlabelled video."""

import tempfile
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F

from perception.datasets.video_sources import find_video_sources
from perception.errors import PerceptionError
from perception.training.config import TrainConfig, open_training_run
from perception.training.tobo.bottleneck import TokenBottleneck, make_fourier_features
from perception.training.tobo.clips import MAX_PAIR_GAP, Clip, load_clips, sample_pairs
from perception.training.tobo.presets import ToboPreset
from perception.training.trainer import select_training_device
from perception.utils.files import check_output_directory
from perception.utils.hub import read_weights
from perception.vision.backbone import POSITION_EMBEDDINGS_KEY, load_backbone, save_backbone
from perception.vision.config import EncoderConfig
from perception.vision.vit import TransformerBlock, ViT

_FINE_TUNING_SCALE = 0.1  # factor on the learning rate of a pretrained encoder
_EVALUATION_BATCH_COUNT, _EVALUATION_BATCH_SIZE = 16, 16
_VISUALIZED_PAIR_COUNT = 8  # rows of reconstructions.png


def pretrain_tobo(
    paths: list[Path],
    train_config: TrainConfig,
    preset: ToboPreset,
    output_directory: Path,
    overwrite: bool = False,
    from_scratch: bool = False,
    validation_paths: list[Path] | None = None,
    network_class: type[TokenBottleneck] = TokenBottleneck,
) -> dict[str, Any]:
    """`paths` are bags or videos. Returns the summary, also written to `training.json`."""
    check_output_directory(output_directory, overwrite)
    config = train_config.encoder
    if output_directory.resolve() == Path(config.backbone):
        raise PerceptionError(
            f"Models may depend on the encoder in {output_directory}. Choose another --out."
        )
    train_clips, validation_clips = _split_clips(paths, validation_paths, config, preset)
    device = select_training_device()
    torch.manual_seed(train_config.seed)
    vit, positions = _create_random_vit(config) if from_scratch else _load_pretrained_vit(config)
    network = network_class(vit, config, *preset.decoder_size).to(device)
    output_directory.mkdir(parents=True, exist_ok=True)
    clip_weights = np.array([len(clip.times) - 1.0 for clip in train_clips])
    clip_probabilities = clip_weights / clip_weights.sum()

    def compute_loss(rng: np.random.Generator) -> Tensor:
        indices = rng.choice(len(train_clips), preset.batch_size, p=clip_probabilities)
        clips = [train_clips[i] for i in indices]
        pairs = torch.from_numpy(sample_pairs(clips, rng)).to(device)
        pairs[::2] = pairs[::2].flip(3)
        reference_images, target_images = _crop_pairs(pairs, config, preset.min_crop_fraction)
        with _make_autocast_context(device):
            loss: Tensor = network(reference_images, target_images, preset.mask_ratio)
        return loss

    learning_rate_scales: dict[nn.Module, float] = {
        vit: preset.encoder_learning_rate_scale * (1 if from_scratch else _FINE_TUNING_SCALE)
    }
    data_paths = [clip.path for clip in train_clips]
    settings = preset, network_class
    with open_training_run(train_config, output_directory, data_paths, vit, settings) as run:
        trainer, summary = run
        trainer.fit(
            "encoder",
            network,
            compute_loss,
            train_config.steps,
            preset.learning_rate,
            0.05,
            preset.accumulation_steps,
            learning_rate_scales,
        )
        with torch.no_grad():
            summary["distance"], visualization = _evaluate_reconstruction(
                network, validation_clips, config, preset
            )
        summary["clips"] = summary.pop("episodes")
        summary["held_back"] = list(
            dict.fromkeys(str(clip.source.path) for clip in validation_clips)
        )
        save_backbone(vit, positions, output_directory)
        visualization.save(output_directory / "reconstructions.png")
    return summary


def _split_clips(
    paths: list[Path],
    validation_paths: list[Path] | None,
    config: EncoderConfig,
    preset: ToboPreset,
) -> tuple[list[Clip], list[Clip]]:
    """By default the last 10% validate, in whole episodes unless those exceed half of the clips."""
    size = round(preset.cache_scale * config.width), round(preset.cache_scale * config.height)
    clips = load_clips(find_video_sources(paths), size)
    if validation_paths:
        validation_clips = load_clips(find_video_sources(validation_paths), size)
        validation_files = {clip.path for clip in validation_clips}
        clips = [clip for clip in clips if clip.path not in validation_files]
    else:
        validation_count = max(len(clips) // 10, 2)
        # An episode is a bag, or a directory with a video from each camera.
        episodes = [x.source.path if x.source.topic else x.source.path.parent for x in clips]
        if (
            len(clips) > validation_count
            and (episode_aligned_count := len(clips) - episodes.index(episodes[-validation_count]))
            <= len(clips) / 2
        ):
            validation_count = episode_aligned_count
        clips, validation_clips = clips[:-validation_count], clips[-validation_count:]
    if not clips or len(validation_clips) < 2:
        raise PerceptionError(
            "Too few video clips: training needs at least one, and validation two. "
            f"A clip is up to 20 s of one camera, with frames under {MAX_PAIR_GAP} s apart."
        )
    return clips, validation_clips


def _load_pretrained_vit(config: EncoderConfig) -> tuple[ViT, Tensor]:
    return load_backbone(config)[0], read_weights(config.backbone, 0)[POSITION_EMBEDDINGS_KEY][
        :, 1:
    ]


def _create_random_vit(config: EncoderConfig) -> tuple[ViT, Tensor]:
    """Returns a ViT-S with ImageNet's normalisation."""
    blocks = [TransformerBlock(384, 6, 1536, 1e-6) for _ in range(config.blocks)]
    vit = ViT(blocks, 384, config.patch, config.patches, 1, 1e-6)
    vit.mean, vit.std = 255 * torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    nn.init.normal_(vit.extras, std=0.02)
    with tempfile.TemporaryDirectory() as directory:  # loading resizes the position embeddings
        save_backbone(vit, make_fourier_features(16, 16, 384)[None], Path(directory))
        return _load_pretrained_vit(config.model_copy(update={"backbone": directory}))


def _make_autocast_context(device: torch.device) -> AbstractContextManager[object]:
    has_bf16 = (
        torch.cuda.is_bf16_supported(including_emulation=False)
        if device.type == "cuda"
        else torch.cpu._is_avx512_bf16_supported()
    )
    return torch.autocast(device.type, torch.bfloat16, enabled=has_bf16)


def _crop_pairs(pairs: Tensor, config: EncoderConfig, min_fraction: float) -> tuple[Tensor, Tensor]:
    """Both images of a pair get the same crop, or the token would describe another scene."""
    side = min_fraction + (1 - min_fraction) * torch.rand(len(pairs), 1, 1)
    windows = torch.cat(
        [side * torch.eye(2), (1 - side) * (2 * torch.rand(len(pairs), 2, 1) - 1)], 2
    )
    size = [len(pairs), 6, config.height, config.width]
    grid = F.affine_grid(windows.to(pairs.device), size, align_corners=False)
    stacked = pairs.permute(0, 1, 4, 2, 3).flatten(1, 2).float()
    crops = F.grid_sample(stacked, grid, padding_mode="border", align_corners=False)
    reference_images, target_images = crops.permute(0, 2, 3, 1).chunk(2, dim=3)
    return reference_images, target_images


def _evaluate_reconstruction(
    network: TokenBottleneck, clips: list[Clip], config: EncoderConfig, preset: ToboPreset
) -> tuple[dict[str, float], Image.Image]:
    """Returns the distances with each clip's own token and another clip's, and an image of both."""
    rng, distances = np.random.default_rng(0), []
    torch.manual_seed(0)

    def sample_batch(indices: Any) -> tuple[Tensor, Tensor]:
        pairs = torch.from_numpy(sample_pairs([clips[i % len(clips)] for i in indices], rng))
        return _crop_pairs(pairs.to(network.places.device), config, 1.0)

    for _ in range(_EVALUATION_BATCH_COUNT):
        clip_indices = rng.integers(len(clips), size=_EVALUATION_BATCH_SIZE)
        (reference_images, target_images), (other_images, _) = (
            sample_batch(clip_indices),
            sample_batch(clip_indices + rng.integers(1, len(clips), _EVALUATION_BATCH_SIZE)),
        )
        visible_indices, masked_indices = network.sample_mask(
            _EVALUATION_BATCH_SIZE, preset.mask_ratio
        )
        hints = network.encode_hints(target_images, visible_indices)
        predictions = [
            network.decode_patches(
                network.encode_class_token(x), hints, visible_indices, masked_indices
            )
            for x in (reference_images, other_images)
        ]
        distances.append(
            torch.stack(
                [network.compute_distance(x, target_images, masked_indices) for x in predictions]
            )
        )
    own_distances, other_distances = torch.cat(distances, dim=1)
    scores = {
        "own_token": own_distances,
        "other_token": other_distances,
        "own_is_better": (own_distances < other_distances).float(),
    }

    reconstructions = [
        network.reconstruct_images(target_images, masked_indices, x)
        for x in (0 * predictions[0], *predictions)
    ]
    rows = torch.cat(
        [F.pad(x, (0, 0, 1, 1, 1, 1)) for x in (reference_images, target_images, *reconstructions)],
        dim=2,
    )
    visualization = Image.fromarray(
        rows[:_VISUALIZED_PAIR_COUNT].flatten(0, 1).byte().cpu().numpy()
    )
    return {name: round(float(x.mean()), 4) for name, x in scores.items()}, visualization
