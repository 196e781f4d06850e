"""Instruction parser loss, from the demonstrations' instructions."""

from itertools import pairwise

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from perception.geometry import Array, compute_yaws
from perception.policies.language.sentence_encoder import SentenceEncoder, TokenEmbeddings
from perception.policies.language.vocabulary import split_words
from perception.policies.waypoint.config import WaypointConfig
from perception.policies.waypoint.instruction_parser import InstructionParser, ParsedInstruction
from perception.policies.waypoint.training.demonstration import Demonstration
from perception.policies.waypoint.training.views import Example

_NEGATIVE_COUNT, _NEGATIVES_PER_BATCH = 600, 4
_MAX_LINE_DEVIATION, _MIN_COSINE = 0.012, 0.995  # m; the cosine of 6°
_DOWNWARD_ROTATION = np.diag([1.0, -1, -1])


class InstructionDataset:
    """The examples' instructions and generated negative sentences, encoded once."""

    def __init__(
        self, examples: list[Example], config: WaypointConfig, device: torch.device
    ) -> None:
        self._device, episode_texts = device, [example.instruction for example in examples]
        texts = list(dict.fromkeys(episode_texts))
        self._text_indices = np.array([texts.index(text) for text in episode_texts])
        self._positive_count = len(texts)
        if not config.language.only_example:
            texts += _make_negative_sentences(texts, tuple(config.language.vocabulary))
        encode, self._tokens = SentenceEncoder(config.language), []
        for start in range(0, len(texts), 64):
            alone, in_context, present = encode(texts[start : start + 64])
            embeddings = torch.stack([alone, in_context], dim=2).half()
            self._tokens += [row[mask] for row, mask in zip(embeddings, present, strict=True)]

        steps = config.waypoints + 2
        roles = np.stack([example.demonstration.get_step_roles(steps) for example in examples])
        swings = np.stack([_compute_swings(example, steps) for example in examples])
        slides = np.stack(
            [_compute_slide_directions(example.demonstration, steps) for example in examples]
        )
        self.roles, self._swings, self._slide_directions = (
            torch.tensor(x, device=device).float() for x in (roles, swings, slides)
        )

    def compute_steps(self, parser: InstructionParser) -> Tensor:
        """[episodes, S, fields], with the demonstrated roles instead of the predicted ones."""
        with torch.no_grad():
            parts = np.array_split(np.arange(len(self.roles)), len(self.roles) // 64 + 1)
            parsed_parts = (
                parser(self._select_embeddings(self._text_indices[part])) for part in parts
            )
            parsed = ParsedInstruction(*map(torch.cat, zip(*parsed_parts, strict=True)))
        return parsed._replace(role_logits=self.roles - 0.5).packed()

    def get_embeddings(self, episodes: Array) -> TokenEmbeddings:
        return self._select_embeddings(self._text_indices[episodes])

    def parse_batch(
        self, parser: InstructionParser, episodes: Array, rng: np.random.Generator
    ) -> tuple[ParsedInstruction, Tensor]:
        """Returns the parsed instructions of `episodes`, and the loss terms that need no images."""
        texts = self._text_indices[episodes]
        if len(self._tokens) > self._positive_count:
            texts = np.append(
                texts, rng.integers(self._positive_count, len(self._tokens), _NEGATIVES_PER_BATCH)
            )
        parsed_with_negatives = parser(self._select_embeddings(texts))
        parsed = ParsedInstruction(*(field[: len(episodes)] for field in parsed_with_negatives))
        roles = self.roles[episodes]
        is_positive = parsed_with_negatives.validity.new_tensor(texts < self._positive_count)
        has_waypoint = roles[..., :1] - roles[..., 1:2]
        loss = (
            2 * F.binary_cross_entropy_with_logits(parsed.role_logits, roles)
            + 0.3 * F.binary_cross_entropy_with_logits(parsed_with_negatives.validity, is_positive)
            + 3 * ((parsed.swing - self._swings[episodes]).abs() * has_waypoint).mean()
            + _compute_prismatic_axis_loss(parsed.prismatic_axis, self._slide_directions[episodes])
        )
        return parsed, loss

    def _select_embeddings(self, texts: Array) -> TokenEmbeddings:
        rows = [self._tokens[text] for text in texts]
        embeddings = pad_sequence(rows, batch_first=True).to(self._device).float()
        return TokenEmbeddings(embeddings[:, :, 0], embeddings[:, :, 1], embeddings[:, :, 1].any(2))


def _compute_swings(example: Example, steps: int) -> Array:
    poses = example.demonstration.get_waypoint_poses(np.zeros(1), steps)[0]
    tilts = Rotation.from_euler("z", -compute_yaws(poses)[:, None]).as_matrix() @ poses[:, :3, :3]
    return np.asarray(Rotation.from_matrix(tilts @ _DOWNWARD_ROTATION).as_rotvec()[:, :2])


def _compute_slide_directions(demonstration: Demonstration, steps: int) -> Array:
    """[S, 3]: the direction of each straight step of constant yaw, in that yaw's frame."""
    slides = np.zeros((steps, 3))
    motion = demonstration.motion
    yaws = compute_yaws(demonstration.waypoints)
    for index, (first, last) in enumerate(pairwise(demonstration.events), start=1):
        start, end = demonstration.waypoints[index - 1 : index + 1, :3, 3]
        path = (
            motion.poses[
                (first.waypoint_time <= motion.times) & (motion.times <= last.waypoint_time), :3, 3
            ]
            - start
        )
        direction = (end - start) / (np.linalg.norm(end - start) + 1e-9)
        deviation = np.linalg.norm(np.cross(path, direction), axis=1).max(initial=0)
        if deviation < _MAX_LINE_DEVIATION and np.cos(yaws[index] - yaws[index - 1]) > _MIN_COSINE:
            slides[index] = Rotation.from_euler("z", -yaws[index - 1]).apply(direction)
    return slides


def _compute_prismatic_axis_loss(axis: Tensor, slides: Tensor) -> Tensor:
    """A step is prismatic if its direction is the same in every demonstration."""
    direction, logit = axis[..., :3], axis[..., 3]
    is_prismatic = F.cosine_similarity(direction.detach(), slides, dim=2) > _MIN_COSINE
    error = (direction - slides).abs().sum(2) * slides.any(2)
    return 4 * (error.mean() + F.binary_cross_entropy_with_logits(logit, is_prismatic.float()))


def _make_negative_sentences(texts: list[str], vocabulary: tuple[str, ...]) -> list[str]:
    """Invalid sentences of known words: shuffled, truncated, or partly replaced."""
    rng, negatives = np.random.default_rng(0), []
    for index in rng.integers(len(texts), size=_NEGATIVE_COUNT):
        words = np.array(split_words(texts[index]) or vocabulary[:1])
        others, start = rng.choice(vocabulary, len(words)), rng.integers(len(words))
        options = [
            rng.permutation(words),
            words[start : start + rng.integers(1, 4)],
            np.where(rng.random(len(words)) < 0.6, others, words),
        ]
        negatives.append(" ".join(options[rng.integers(3)]))
    positives = {" ".join(split_words(text)) for text in texts}
    return [negative for negative in negatives if not any(s in negative for s in positives if s)]
