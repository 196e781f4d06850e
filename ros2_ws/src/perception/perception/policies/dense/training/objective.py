"""One training step of the whole network.

The detector dominates the cost, so it runs on a small batch. Its outputs go into a replay buffer,
which supplies the memory bank's past frames, and a much larger batch for the later layers.
"""

import numpy as np
import torch
from torch import Tensor, nn

from perception.geometry import Array
from perception.policies.dense.color_prior import AnchorColors
from perception.policies.dense.config import DenseConfig
from perception.policies.dense.hand_trail import METRES_PER_RADIAN
from perception.policies.dense.keypoint_detector import Heatmaps
from perception.policies.dense.keypoint_fusion import FrameHistory
from perception.policies.dense.keypoints import (
    HEATMAP_COUNT,
    KEYFRAME_COUNT,
    KEYPOINT_FIELDS,
    LOCAL_COUNT,
    LOCAL_FIELDS,
    Keyframe,
    Keypoints,
    LocalPoints,
)
from perception.policies.dense.network import DenseNetwork
from perception.policies.dense.training import losses
from perception.policies.dense.training.augmentation import (
    RigidTransform,
    augment_appearance,
    displace_hands,
)
from perception.policies.dense.training.dataset import DenseDataset
from perception.policies.dense.training.recovery import add_missed_grasps
from perception.policies.language.sentence_encoder import TokenEmbeddings
from perception.policies.modules.layers import compute_norm
from perception.vision.scene import get_hand_positions

DETECTOR_BATCH_SIZE = 16

_GPU_BATCH_SCALE = 4  # there, launching the kernels takes longer than running them
_REPLAY_BATCH_SIZE, _COLOR_BATCH_SIZE, _PERTURBATION_COUNT = 112, 40, 3
_MAX_YAW, _MAX_SHIFT = 0.3, 0.06  # rad and m, of the rigid augmentation
_FRAME_DROPOUT, _TRAIL_DROPOUT, _INPUT_DROPOUT = 0.2, 0.15, 0.25
_MIN_HAND_NOISE, _MAX_HAND_NOISE, _HAND_NOISE_GAIN = 0.0015, 0.02, 0.12  # m, m, and per m
_OUTLIER_SCALE, _MAX_OUTLIER_SCALE = 0.08, 0.06  # m, at a log scale of 0, and at most
_PROXIMITY_DROPOUT = 0.2
_TIME_JITTER = 2  # label samples


class DenseObjective(nn.Module):
    """The replay buffer is module state, so that a checkpoint includes it."""

    keypoints: Tensor
    local_points: Tensor
    surface_colors: Tensor
    is_stored: Tensor

    def __init__(self, network: DenseNetwork, config: DenseConfig, dataset: DenseDataset) -> None:
        super().__init__()
        self.network, self._config, self._dataset = network, config, dataset
        shape = len(dataset), int(dataset.view_counts.max())
        self.register_buffer("keypoints", torch.zeros(*shape, KEYFRAME_COUNT, KEYPOINT_FIELDS))
        self.register_buffer("local_points", torch.zeros(*shape, LOCAL_COUNT, LOCAL_FIELDS))
        self.register_buffer("surface_colors", torch.zeros(*shape, HEATMAP_COUNT, 4))
        self.register_buffer("is_stored", torch.zeros(shape, dtype=torch.bool))
        self.to(dataset.device)

    def forward(self, rng: np.random.Generator) -> Tensor:
        dataset, labels = self._dataset, self._dataset.labels
        scale = _GPU_BATCH_SCALE if dataset.device.type == "cuda" else 1
        rows = dataset.sample_rows(rng, scale * DETECTOR_BATCH_SIZE)
        cameras = rng.integers(dataset.view_counts[rows])
        keypoints, local, surface_colors, detector_loss = self._train_detector(rows, cameras, rng)
        self.store_detections(rows, cameras, keypoints, local, surface_colors)

        is_stored = self.is_stored.cpu().numpy()
        replayed = dataset.sample_rows(
            rng, scale * _REPLAY_BATCH_SIZE, np.asarray(is_stored.any(1))
        )
        rows = np.r_[rows, replayed]
        cameras = np.r_[
            cameras, (is_stored[replayed] * rng.random(is_stored[replayed].shape)).argmax(1)
        ]
        history = self.load_history(rows, rng)
        local_points = torch.cat([local.pack(), self.local_points[rows, cameras][len(local[0]) :]])
        result = self.network.fusion(history)
        keyframes, is_last = (
            dataset.to_tensor(x[dataset.samples[rows]])
            for x in (labels.keyframes, labels.is_last_keyframe)
        )
        fusion_loss = losses.compute_fusion_loss(result, keyframes, is_last)
        action_loss = self._train_action_head(
            np.tile(rows, _PERTURBATION_COUNT),
            Keypoints.unpack(result.keypoints.pack().detach().repeat(_PERTURBATION_COUNT, 1, 1)),
            LocalPoints.unpack(local_points.repeat(_PERTURBATION_COUNT, 1, 1)),
            rng,
        )
        color_count = scale * _COLOR_BATCH_SIZE
        color_loss = self._train_color_prior(rows[:color_count], cameras[:color_count])
        return detector_loss.mean() + 0.3 * fusion_loss.mean() + 3 * action_loss + color_loss.mean()

    def embed_instructions(self, rows: Array) -> Tensor:
        if (tokens := self._dataset.sentence_tokens) is None:
            return self.network.example_embedding.expand(len(rows), -1)
        sentences, indices = np.unique(self._dataset.sentence_indices[rows], return_inverse=True)
        embeddings: Tensor = self.network.instruction_encoder(
            TokenEmbeddings(*(x[sentences] for x in tokens))
        )
        return embeddings[indices]

    def detect_keypoints(
        self, rows: Array, cameras: Array
    ) -> tuple[Keypoints, LocalPoints, Heatmaps]:
        """As in inference, without augmentation."""
        dataset = self._dataset
        hands, context = dataset.to_tensor(dataset.hands[rows]), self._build_context(rows)
        scene, colors = dataset.load_scene(rows, cameras), self._predict_colors(rows, cameras)
        return self.network.detector.forward(
            scene, hands, get_hand_positions(hands), context, colors
        )

    def store_detections(
        self,
        rows: Array,
        cameras: Array,
        keypoints: Keypoints,
        local: LocalPoints,
        surface_colors: Tensor | None = None,
    ) -> None:
        first = np.unique(np.c_[rows, cameras], axis=0, return_index=True)[1]  # for determinism
        indices = rows[first], cameras[first]
        self.keypoints[indices] = keypoints.pack().detach()[first]
        self.local_points[indices] = local.pack().detach()[first]
        self.is_stored[indices] = True
        if surface_colors is not None:
            self.surface_colors[indices] = surface_colors[first]

    def load_history(self, rows: Array, rng: np.random.Generator | None = None) -> FrameHistory:
        """With `rng`, some past frames are dropped. A view that is not stored repeats another."""
        dataset = self._dataset
        frames = np.c_[dataset.memory_rows[rows], rows]
        is_stored = self.is_stored[frames]
        is_valid = (frames >= 0) & is_stored.any(2).cpu().numpy()
        if rng:
            is_valid[:, :-1] &= rng.random(is_valid[:, :-1].shape) > _FRAME_DROPOUT
        keypoints = self.keypoints[frames]
        if keypoints.shape[2] > 1:
            fallback = self.keypoints[frames, is_stored.byte().argmax(2)][:, :, None]
            keypoints = torch.where(is_stored[..., None, None], keypoints, fallback)
        travel = dataset.labels.finger_travel[dataset.samples[frames]]
        ages = dataset.times[rows, None] - dataset.times[frames]
        return FrameHistory(
            keypoints,
            dataset.to_tensor(dataset.hands[frames]),
            dataset.to_tensor((travel[:, -1:] - travel) * is_valid),
            dataset.to_tensor(np.where(is_valid, ages, 2 * self._config.memory.window)),
        )

    def _build_context(self, rows: Array) -> Tensor:
        dataset = self._dataset
        hands = dataset.to_tensor(dataset.hands[rows])
        trails = dataset.to_tensor(dataset.labels.trails[dataset.samples[rows]])
        return self.network.build_context(hands, trails, self.embed_instructions(rows))

    @torch.no_grad()
    def _predict_colors(self, rows: Array, cameras: Array) -> AnchorColors:
        """Without gradients, or the heatmap loss would make the prior discriminative."""
        prior = self.network.color_prior
        patch_summaries, is_empty = self._dataset.load_patch_summaries(rows, cameras)
        return prior.forward(
            self._build_context(rows), prior.summarize_views(patch_summaries), is_empty
        )

    def _train_color_prior(self, rows: Array, cameras: Array) -> Tensor:
        prior = self.network.color_prior
        patch_summaries = self._dataset.load_patch_summaries(rows, cameras)[0].flatten(1, 2)
        return losses.compute_color_loss(
            prior.predict_mixture(self._build_context(rows)),
            prior.compute_patch_logits(patch_summaries),
            patch_summaries[..., :3],
            self.surface_colors[rows, cameras],
        )

    def _train_detector(
        self, rows: Array, cameras: Array, rng: np.random.Generator
    ) -> tuple[Keypoints, LocalPoints, Tensor, Tensor]:
        """Returns the detections in the unaugmented frame, the colour labels, and the loss."""
        dataset, network, samples = self._dataset, self.network, self._dataset.samples[rows]
        hands, scene = dataset.to_tensor(dataset.hands[rows]), dataset.load_scene(rows, cameras)
        context_hands, trails, _ = self._load_hand_samples(samples, rng)
        context = network.build_context(context_hands, trails, self.embed_instructions(rows))
        transform = RigidTransform.sample_planar(
            get_hand_positions(hands), _MAX_YAW, _MAX_SHIFT, rng
        )
        mean = network.detector.point_encoder.feature_mean
        scene = augment_appearance(scene, mean, self._config.encoder)
        hands = transform.transform_hands(hands)
        # Some samples get another's hand position, or the target would be whatever is nearest.
        positions = get_hand_positions(hands) + 0.012 * torch.randn_like(hands[:, :3])
        is_swapped = torch.rand_like(positions[:, :1]) < _PROXIMITY_DROPOUT
        positions = torch.where(is_swapped, positions.roll(1, 0), positions)
        colors = self._predict_colors(rows, cameras)
        keypoints, local, heatmaps = network.detector(
            transform.transform_scene(scene),
            hands,
            positions,
            context,
            colors,
            transform.rotation,
        )
        keyframes = transform.transform_hands(dataset.to_tensor(dataset.labels.keyframes[samples]))
        is_last = dataset.to_tensor(dataset.labels.is_last_keyframe[samples])
        surface_colors = losses.measure_surface_colors(heatmaps, keyframes)
        is_retreating = dataset.to_tensor(dataset.labels.is_retreating[samples])
        loss = losses.compute_heatmap_loss(heatmaps, keyframes, is_retreating)
        loss = loss + losses.compute_keypoint_loss(keypoints, keyframes, is_last)
        inverse = transform.invert()
        return (
            inverse.transform_keypoints(keypoints),
            inverse.transform_local_points(local),
            surface_colors,
            loss,
        )

    def _train_action_head(
        self, rows: Array, keypoints: Keypoints, local: LocalPoints, rng: np.random.Generator
    ) -> Tensor:
        """The hand is displaced while its targets stay, so the head learns to correct errors."""
        dataset, labels = self._dataset, self._dataset.labels
        samples = dataset.jitter_samples(rows, rng, _TIME_JITTER)
        hands, trails, targets = self._load_hand_samples(samples, rng)
        keyframes, is_done = (
            dataset.to_tensor(x[samples]) for x in (labels.keyframes, labels.is_done)
        )
        events = get_hand_positions(keyframes[:, [Keyframe.NEXT_EVENT, Keyframe.PREVIOUS_EVENT]])
        clearance = compute_norm(events - get_hand_positions(hands)[:, None]).amin(1)
        noise = (_MIN_HAND_NOISE + _HAND_NOISE_GAIN * clearance).clamp(max=_MAX_HAND_NOISE)
        noise = noise * 2 * torch.rand_like(noise)
        shift, turn = noise * torch.randn(2, len(rows), 3, device=noise.device)
        turn = turn / METRES_PER_RADIAN
        lags = self.network.action_head.lags
        jitter = 0.2 * lags * torch.randn(2, *trails.shape[:2], 3, device=noise.device)
        trails = displace_hands(trails, shift[:, None] + jitter[0], turn[:, None] + jitter[1])
        hands = displace_hands(hands, shift, turn)
        motion = get_hand_positions(hands) - get_hand_positions(
            dataset.to_tensor(dataset.hands[rows])
        )
        local = local._replace(position=local.position + local.attached_fraction * motion[:, None])

        # A sample whose next event was predicted at another mode cannot explain its action.
        error = compute_norm(keypoints.position[:, Keyframe.NEXT_EVENT] - events[:, 0])[:, 0]
        weights = 0.1 + 1 / (1 + (error / 0.04) ** 2)
        weights = weights * dataset.to_tensor(labels.has_action[samples])
        keypoints, local = _drop_inputs(keypoints, local, get_hand_positions(hands))
        transform = RigidTransform.sample_planar(get_hand_positions(hands), _MAX_YAW, 0, rng)
        hands = transform.transform_hands(hands)
        actions = self.network.action_head(
            transform.transform_keypoints(keypoints),
            transform.transform_local_points(local),
            hands,
            transform.transform_hands(trails),
            self.embed_instructions(rows),
            self.network.table_height,
        )
        targets = transform.transform_hands(targets)
        loss = losses.compute_action_loss(actions, hands, targets, is_done, self._config)
        return (weights * loss).sum() / weights.sum().clamp(min=1)

    def _load_hand_samples(self, samples: Array, rng: np.random.Generator) -> tuple[Tensor, ...]:
        """Hands, trails and targets. Some trails are truncated, as if starting in mid-task."""
        hands, trails, targets = add_missed_grasps(self._dataset.labels, samples, self._config, rng)
        count, lag_count = trails.shape[:2]
        is_truncated = rng.random(count) < _TRAIL_DROPOUT
        lengths = np.where(is_truncated, rng.integers(lag_count, size=count), lag_count)
        indices = np.minimum(np.arange(1, lag_count + 1), lengths[:, None])
        trails = np.concatenate([hands[:, None], trails], axis=1)[
            np.arange(count)[:, None], indices
        ]
        return tuple(map(self._dataset.to_tensor, (hands, trails, targets)))


def _drop_inputs(
    keypoints: Keypoints, local: LocalPoints, hand_positions: Tensor
) -> tuple[Keypoints, LocalPoints]:
    """The detector partly memorises its training frames. On new scenes its errors are many times
    its predicted scale, so the head must not rely on an uncertain keypoint."""
    is_outlier = torch.rand_like(keypoints.log_scale) < _INPUT_DROPOUT
    outlier_scale = (_OUTLIER_SCALE * keypoints.log_scale.exp()).clamp(max=_MAX_OUTLIER_SCALE)
    noise = (0.001 + outlier_scale * is_outlier) * torch.randn_like(keypoints.position)
    axis_noise = (0.02 + 4 * outlier_scale * is_outlier) * torch.randn_like(keypoints.y_axis)
    is_kept = torch.rand_like(local.attached_fraction[:, :1]) > _INPUT_DROPOUT
    position = torch.where(is_kept, local.position, hand_positions[:, None])
    return (
        keypoints._replace(
            position=keypoints.position + noise, y_axis=keypoints.y_axis + axis_noise
        ),
        LocalPoints(position, local.attached_fraction * is_kept, local.descriptor * is_kept),
    )
