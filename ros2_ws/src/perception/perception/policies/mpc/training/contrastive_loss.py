"""CAPE's goal-convergent contrastive loss: two paths to one frame must predict one embedding."""

from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from perception.policies.modules.layers import ABSENT, compute_norm
from perception.policies.mpc.cape import Cape, CapeContext
from perception.policies.mpc.training.dataset import PlayDataset, ViewIndex

NEGATIVE_TYPES = ("near-time", "swapped-action", "cross-trajectory")

_BATCH_SIZE = 16
# seconds; the range is from a goal to its near-time negative
_MAX_BRANCH_DURATION, _NEAR_TIME_RANGE = 2.5, (0.3, 1.2)
_MIN_NEGATIVE_DISTANCE = 0.015  # m between final hand positions; a closer negative is masked
_TEMPERATURE = 0.1
_DROPOUT = 0.2  # of the feature channels


class GoalConvergentLoss:
    def __init__(
        self,
        cape: Cape,
        dataset: PlayDataset,
        horizon: int,
        negative_types: Collection[str] = NEGATIVE_TYPES,
    ) -> None:
        self._cape, self._dataset, self._horizon = cape, dataset, horizon
        self._negative_types = negative_types

    def __call__(self, rng: np.random.Generator) -> Tensor:
        cape, dataset = self._cape, self._dataset
        branch_views, sequences = zip(
            *(self._sample_branches(view, rng) for view in dataset.sample_views(rng, _BATCH_SIZE)),
            strict=True,
        )
        scene = dataset.load_scene(
            [view for role in zip(*branch_views, strict=True) for view in role]
        )
        dropout_mask = F.dropout(
            torch.ones_like(scene.features[:_BATCH_SIZE, :1]), _DROPOUT
        ).repeat(4, 1, 1)
        context_chunks = (
            x.chunk(4)
            for x in cape.encode_context(scene._replace(features=scene.features * dropout_mask))
        )
        first_context, second_context, goal_context, near_time_context = (
            CapeContext(*pair) for pair in zip(*context_chunks, strict=True)
        )
        first_actions, second_actions, near_time_actions = dataset.to_tensor(
            np.array(sequences)
        ).unbind(1)

        def predict_final_latent(context: CapeContext, actions: Tensor) -> Tensor:
            latents: Tensor = cape(context, actions[:, :1], actions[:, 1:])
            return latents[:, -1]

        def is_valid_negative(actions: Tensor) -> Tensor:
            return compute_norm((actions - first_actions)[:, -1, :3]) > _MIN_NEGATIVE_DISTANCE

        swapped_actions = (first_actions - F.pad(first_actions[:, :1, :4], (0, 1))).roll(1, 0)
        swapped_actions = swapped_actions + F.pad(first_actions[:, :1, :4], (0, 1))
        first_latent = predict_final_latent(first_context, first_actions)
        second_latent = predict_final_latent(second_context, second_actions)
        goal_latent = cape.encode_state(goal_context)
        episodes = dataset.to_tensor(np.array([views[0].episode for views in branch_views]))
        negatives = {
            "near-time": (
                cape.encode_state(near_time_context)[:, None],
                is_valid_negative(near_time_actions),
            ),
            "swapped-action": (
                predict_final_latent(first_context, swapped_actions)[:, None],
                is_valid_negative(swapped_actions),
            ),
            "cross-trajectory": (
                goal_latent.expand(_BATCH_SIZE, -1, -1),
                episodes[:, None] != episodes,
            ),
        }

        def compute_info_nce(
            anchor: Tensor, positive: Tensor, type_names: Collection[str]
        ) -> Tensor:
            logits = [(anchor * positive).sum(1, keepdim=True)]
            for latents, is_valid in (
                negatives[name] for name in type_names if name in self._negative_types
            ):
                logits.append((anchor[:, None] * latents).sum(2) - ABSENT * ~is_valid)
            return -(torch.cat(logits, dim=1) / _TEMPERATURE).log_softmax(1)[:, 0].mean()

        return (
            compute_info_nce(first_latent, second_latent, NEGATIVE_TYPES)
            + compute_info_nce(first_latent, goal_latent, NEGATIVE_TYPES)
            + compute_info_nce(goal_latent, first_latent, NEGATIVE_TYPES)
            + compute_info_nce(
                cape.predict_without_actions(first_context),
                goal_latent,
                ("near-time", "cross-trajectory"),
            )
            / 2
        )

    def _sample_branches(
        self, goal_view: ViewIndex, rng: np.random.Generator
    ) -> tuple[list[ViewIndex], list[np.ndarray]]:
        """Returns four views and three action sequences.

        The views are two starts, the goal and a near-time negative. The sequences lead from each
        start to the goal, and from the first start to the negative.
        """
        features, trajectory, _ = self._dataset.episodes[goal_view.episode]
        times = features.times
        offsets = [
            *-rng.uniform(0, (_MAX_BRANCH_DURATION, 1)),
            0,
            rng.choice([-1, 1]) * rng.uniform(*_NEAR_TIME_RANGE),
        ]
        target_times = times[max(goal_view.frame, min(len(times) - 1, 2))] + np.array(offsets)
        # The noise selects a random one of a frame's augmented copies.
        frames = (
            np.abs(times - target_times[:, None]) + 1e-3 * rng.random((4, len(times)))
        ).argmin(1)
        cameras = [goal_view.camera] * 4
        if rng.random() < 0.3:  # with several cameras, the goal may come from another one
            cameras[2:] = [int(rng.integers(features.camera_positions.shape[1]))] * 2
        views = [ViewIndex(goal_view.episode, *pair) for pair in zip(frames, cameras, strict=True)]
        spans = times[frames[[[0, 2], [1, 2], [0, 3]],]]
        return views, [
            trajectory.extract_action_sequence(start, stop, self._horizon) for start, stop in spans
        ]
