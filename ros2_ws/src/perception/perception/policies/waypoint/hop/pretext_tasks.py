"""HOP's five pretext tasks. A trajectory is the contents of one camera's memory bank at one time.

The paper samples one task per step. Here every task runs on each batch, since the point feature
encoder dominates the cost and is shared by all. B is trajectories, and F their frames.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from perception.errors import PerceptionError
from perception.geometry import Array
from perception.policies.language.sentence_encoder import SentenceEncoder, TokenEmbeddings
from perception.policies.language.vocabulary import split_words
from perception.policies.modules.layers import ABSENT
from perception.policies.modules.point_encoder import PointFeatures
from perception.policies.modules.surfaces import compute_squared_distances
from perception.policies.waypoint.config import WaypointConfig
from perception.policies.waypoint.hop.fusion import FusionNetwork, InstructionTokens
from perception.policies.waypoint.training.instruction_loss import InstructionDataset
from perception.policies.waypoint.training.views import ViewDataset

TASK_WEIGHTS = {"mlm": 1, "tim": 5, "tom": 5, "gom": 10, "aph": 1}

_BATCH_SIZE = 6
_MASK_PROBABILITY = 0.15  # per word
_SHUFFLE_PROBABILITY = 0.7  # per trajectory
_SHUFFLED_FRAME_COUNT = 3  # in each shuffled trajectory
_TARGET_SIGMA = 0.015  # m, of APH's target heatmap
_SUCCESS_RADIUS = 0.04  # m, within which an APH prediction is correct


class TrajectoryBatch(NamedTuple):
    rows: Array  # [B, F] view indices
    episodes: Array  # [B]
    instruction: InstructionTokens
    surface: PointFeatures
    frames: Tensor  # [B, F, channels]
    ages: Tensor  # [B, F]


class PretextResult(NamedTuple):
    loss: Tensor
    is_correct: Tensor  # per sample
    chance_accuracy: float  # of a prediction that ignores the input


class PretextTasks:
    def __init__(
        self, views: ViewDataset, config: WaypointConfig, network: FusionNetwork, word_ids: Tensor
    ) -> None:
        """`word_ids` are the sorted token ids that MLM predicts among."""
        self._views, self._network, self._word_ids = views, network, word_ids
        self._encoder = SentenceEncoder(config.language)
        self._instructions = InstructionDataset(views.examples, config, views.device)
        self._texts = np.array(
            [" ".join(split_words(example.instruction)) for example in views.examples]
        )
        camera_counts = np.array(
            [example.features.camera_positions.shape[1] for example in views.examples]
        )
        rows = np.arange(len(views))
        banks = views.memory_rows.reshape(len(views), len(network.slots), -1)
        banks = banks[rows, :, (rows - views.starts[views.episode]) % camera_counts[views.episode]]
        self._banks = banks[(banks >= 0).all(1)]
        if not len(self._banks):
            raise PerceptionError(
                f"No bag has {len(network.slots)} frames within the memory's window."
            )

    def get_available_tasks(
        self,
    ) -> dict[str, Callable[[TrajectoryBatch, np.random.Generator], PretextResult]]:
        """MLM and TIM need at least two distinct instructions."""
        has_distinct_texts = len(set(self._texts[self._views.episode[self._banks[:, -1]]])) > 1
        language_tasks = (
            {"mlm": self.run_masked_language_modeling, "tim": self.run_instruction_matching}
            if has_distinct_texts
            else {}
        )
        return language_tasks | {
            "tom": self.run_trajectory_ordering,
            "gom": self.run_group_ordering,
            "aph": self.run_action_prediction,
        }

    def sample_batch(
        self, rng: np.random.Generator, hand_state_probability: float = 0.5
    ) -> TrajectoryBatch:
        """Only some trajectories get the hand state, since it alone reveals the frame order."""
        views = self._views
        network = self._network
        rows = rng.choice(self._banks, _BATCH_SIZE)
        surface = network.keypoint_detector.encode_points(views.load_scene(rows.ravel()))
        episodes = views.episode[rows[:, -1]]
        has_hand_state = views.to_tensor(rng.random(_BATCH_SIZE) < hand_state_probability)
        frames = network.encode_frames(
            surface, views.to_tensor(views.hand_states[rows]), has_hand_state
        )
        ages = views.to_tensor(views.times[rows[:, -1:]] - views.times[rows])
        return TrajectoryBatch(
            rows,
            episodes,
            network.encode_words(self._instructions.get_embeddings(episodes)),
            surface,
            frames,
            ages,
        )

    def run_masked_language_modeling(
        self, batch: TrajectoryBatch, rng: np.random.Generator
    ) -> PretextResult:
        """MLM. Masking precedes the sentence encoder, or words would leak into their context."""
        ids, present = self._encoder.tokenize(self._texts[batch.episodes].tolist())
        is_word = torch.isin(ids, self._word_ids)
        random_values = torch.from_numpy(rng.random(ids.shape)) + ~is_word
        masked = is_word & (
            (random_values < _MASK_PROBABILITY)
            | (random_values == random_values.amin(1, keepdim=True))
        )
        words = self._encoder.encode(ids.masked_fill(masked, self._encoder.mask_id), present)
        instruction = self._network.encode_words(
            TokenEmbeddings(*(x.to(self._views.device) for x in words))
        )
        logits = self._network.to_word(
            self._network(instruction, batch.frames, batch.ages)[0][masked]
        )
        majority_frequency = ids[is_word].bincount(minlength=1).max() / is_word.sum().clamp(min=1)
        return _score_classification(
            logits,
            torch.searchsorted(self._word_ids, ids[masked]).numpy(),
            float(majority_frequency),
        )

    def run_instruction_matching(
        self, batch: TrajectoryBatch, rng: np.random.Generator
    ) -> PretextResult:
        """TIM. Each pair of different instructions is used in both orders. Half of the samples
        therefore match, and neither the words nor the frames alone predict the label."""
        texts = self._texts[batch.episodes]
        own_indices, other_indices = np.nonzero(texts[:, None] != texts)
        frame_indices, text_indices = (
            np.r_[np.arange(_BATCH_SIZE), own_indices],
            np.r_[np.arange(_BATCH_SIZE), other_indices],
        )
        words, frames = self._network(
            batch.instruction.select_rows(text_indices),
            batch.frames[frame_indices],
            batch.ages[frame_indices],
        )
        text_embedding, trajectory_embedding = words[:, 0], frames.mean(1)
        logits = self._network.to_match(
            torch.cat(
                [text_embedding, trajectory_embedding, text_embedding * trajectory_embedding], dim=1
            )
        )
        return _score_classification(
            torch.cat([logits[_BATCH_SIZE:], logits[own_indices]]),
            np.arange(2).repeat(len(own_indices)),
            0.5,
        )

    def run_trajectory_ordering(
        self, batch: TrajectoryBatch, rng: np.random.Generator
    ) -> PretextResult:
        """TOM. Accuracy counts only moved frames, by the argmax over slots other than their own."""
        slots = np.arange(batch.rows.shape[1])
        permutations = np.tile(slots, (_BATCH_SIZE, 1))
        for index in np.flatnonzero(rng.random(_BATCH_SIZE) < _SHUFFLE_PROBABILITY):
            shuffled_slots = rng.permutation(slots)[:_SHUFFLED_FRAME_COUNT]
            permutations[index, shuffled_slots] = rng.permutation(shuffled_slots)
        shuffled = batch.frames[np.arange(_BATCH_SIZE)[:, None], permutations]
        logits = self._network.to_frame_index(self._network(batch.instruction, shuffled)[1])
        off_diagonal_logits = logits - ABSENT * self._views.to_tensor(np.eye(len(slots)))
        is_correct = _score_classification(
            off_diagonal_logits[permutations != slots], permutations[permutations != slots]
        ).is_correct
        loss = _score_classification(logits.flatten(0, 1), permutations.ravel()).loss
        return PretextResult(loss, is_correct, 1 / (len(slots) - 1))

    def run_group_ordering(self, batch: TrajectoryBatch, rng: np.random.Generator) -> PretextResult:
        """GOM. The two halves are in order, swapped, or the second is from another episode.

        Accuracy counts only the first two classes, since the third needs no temporal order.
        """
        first_half, second_half = batch.frames.chunk(2, dim=1)
        mixed = np.flatnonzero(batch.episodes != np.roll(batch.episodes, 1))
        groups = [
            (first_half, second_half),
            (second_half, first_half),
            (first_half[mixed], second_half[mixed - 1]),
        ]
        instruction = batch.instruction.select_rows(
            np.r_[np.arange(_BATCH_SIZE), np.arange(_BATCH_SIZE), mixed]
        )
        _, frames = self._network(
            instruction, torch.cat([torch.cat(pair, dim=1) for pair in groups])
        )
        logits = self._network.to_grouping(frames.flatten(1))
        labels = np.arange(3).repeat([_BATCH_SIZE, _BATCH_SIZE, len(mixed)])
        is_correct = _score_classification(logits[labels < 2, :2], labels[labels < 2]).is_correct
        return PretextResult(_score_classification(logits, labels).loss, is_correct, 0.5)

    def run_action_prediction(
        self, batch: TrajectoryBatch, rng: np.random.Generator
    ) -> PretextResult:
        """APH. As in navigation, an action is a choice among positions: here, the target point."""
        views, rows, (_, points, usable, _) = self._views, batch.rows.ravel(), batch.surface
        steps = views.steps[rows].clip(max=views.needs_detection.shape[1] - 1)
        targets = views.to_tensor(views.positions[rows, steps, None])
        distances = compute_squared_distances(targets, points)[:, 0] + 1 - usable
        has_target = views.to_tensor(
            views.needs_detection[rows, steps] & (views.steps[rows] == steps)
        ).bool()
        has_target &= distances.amin(1) < (2 * _SUCCESS_RADIUS) ** 2  # otherwise out of view
        _, frames = self._network(batch.instruction, batch.frames, batch.ages, causal=True)
        logits = self._network.predict_target_logits(batch.surface, frames)[has_target]
        distances = distances[has_target]
        target = (-distances / (2 * _TARGET_SIGMA**2)).softmax(1)
        loss = -(target * logits.log_softmax(1).clamp(min=-50)).sum() / max(len(logits), 1)
        is_near = distances < distances.amin(1, keepdim=True) + _SUCCESS_RADIUS**2
        chance_accuracy = (is_near.sum(1) / usable[has_target].sum(1)).mean().nan_to_num()
        return PretextResult(
            loss, is_near.gather(1, logits.argmax(1, True))[:, 0], float(chance_accuracy)
        )


def _score_classification(
    logits: Tensor, labels: Array, chance_accuracy: float = 0
) -> PretextResult:
    """`labels` may be empty."""
    targets = torch.as_tensor(labels, device=logits.device)
    loss = F.cross_entropy(logits, targets, reduction="sum") / max(len(labels), 1)
    return PretextResult(loss, logits.argmax(1) == targets, chance_accuracy)
