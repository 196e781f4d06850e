"""Open-loop evaluation of a world model on a recording.

Each query is a frame and the end effector's action sequence over the next second. Retrieval selects
the final frame among its neighbours. Matching selects that action sequence among others from the
recording.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from perception.datasets.episode_source import EndEffectorTrajectory
from perception.engines.runtime import Runtime
from perception.geometry import Array
from perception.policies.mpc.cape import CapeContext
from perception.policies.mpc.cost import HAND_WEIGHT, TARGET_OBJECT_WEIGHT, CostWeights
from perception.policies.mpc.model import WorldModel
from perception.policies.mpc.networks import build_state_encoder_network
from perception.policies.mpc.state_encoder import StateEncoder, StateEncoding, tokens_to_scene
from perception.policies.mpc.tracking import ObjectTracks
from perception.policies.mpc.training.segmentation import SegmentedTrajectory
from perception.types import SECOND, ActionChunk
from perception.utils.timing import RateLimiter
from perception.vision.scene import Scene
from perception.vision.tokens import Tokens

_SAMPLE_PERIOD, _HORIZON = 0.2, 1.0  # seconds
_CANDIDATE_COUNT = 16
_POSITION_TOLERANCE = 0.02  # m; hand positions closer than this count as the same answer
_MAX_ERROR = 0.05  # m; the error assigned to an undetected object or hand


class WorldModelEvaluator:
    stage_name, output_filename = "planner", "states.npz"

    def __init__(self, model: WorldModel, camera_count: int, runtime: Runtime) -> None:
        self._model, self.config = model, model.config
        self._engine = runtime.load(build_state_encoder_network(model, camera_count))
        self._perception = StateEncoder(model.network.object_detector, model.network.cape)
        self.hold, self.heatmap = None, torch.empty(0)
        self.reset()

    def reset(self) -> None:
        self._rate_limiter = RateLimiter(_SAMPLE_PERIOD)

    def apply_instruction(self, instruction: str | None, recorded_instruction: str) -> str:
        return ""

    def __call__(self, tokens: Tokens) -> ActionChunk:
        self._outputs = StateEncoding(*(x.cpu() for x in self._engine(*tokens_to_scene(tokens))))
        self.heatmap = self._outputs.heatmap
        return ActionChunk.make_hold(tokens.stamp_ns)

    def make_output_row(self, tokens: Tokens, chunk: ActionChunk) -> dict[str, Any] | None:
        if not self._rate_limiter.is_due(tokens.stamp_ns):
            return None
        hand, scene = np.full(3, np.nan, "f4"), tokens_to_scene(tokens)
        if self.config.has_depth:
            detection = self._perception.detect_hand(Scene(*(field.cpu() for field in scene)))
            hand = detection.position.numpy() if detection.presence > 0 else hand
        objects, _, keys, values = (x.numpy() for x in self._outputs)
        return {"things": objects, "hand": hand, "keys": keys[0], "values": values[0]}

    def compute_metrics(
        self, blocks: Iterable[dict[str, Array]], motions: dict[int, EndEffectorTrajectory]
    ) -> dict[str, Any]:
        """Return accuracy in per cent: the model, its embedding alone, action-blind, and chance."""
        outcomes: dict[tuple[str, str], list[float]] = defaultdict(list)
        paths = {segment: SegmentedTrajectory(motion) for segment, motion in motions.items()}
        for block in blocks:
            for segment, path in paths.items():
                rows = {
                    name: values[block["restarts"] == segment] for name, values in block.items()
                }
                _score_queries(self._model, rows, path, outcomes)
        scores: dict[str, Any] = {"questions": len(outcomes.get(("retrieval", "model"), []))}
        for (metric, predictor), correct in outcomes.items():
            scores.setdefault(metric, {})[predictor] = round(100 * float(np.mean(correct)), 1)
        return {"error": {}, "foresight": scores}


def _score_queries(
    model: WorldModel,
    rows: dict[str, Array],
    path: SegmentedTrajectory,
    outcomes: dict[tuple[str, str], list[float]],
) -> None:
    times = (rows["stamp_ns"] - path.motion.start_ns) / SECOND
    cape = model.network.cape
    ends = np.searchsorted(times, times + _HORIZON - _SAMPLE_PERIOD / 2)
    hand_positions = path.interpolate_actions(times)[:, :3]
    starts = np.flatnonzero(ends < len(times))
    starts = starts[
        np.linalg.norm(hand_positions[ends[starts]] - hand_positions[starts], axis=1)
        > _POSITION_TOLERANCE
    ]
    if len(starts) < 2:
        return
    sequences = np.array(
        [
            path.extract_action_sequence(times[i], times[ends[i]], model.config.horizon)
            for i in starts
        ]
    )
    contexts = CapeContext(torch.tensor(rows["keys"]), torch.tensor(rows["values"]))
    latents, rng = cape.encode_state(contexts), np.random.default_rng(0)
    objects = [
        torch.from_numpy(ObjectTracks.from_detections(packed).positions)
        for packed in rows["things"]
    ]

    for start, sequence in zip(starts, sequences, strict=True):
        end = ends[start]
        context = CapeContext(*(x[start : start + 1] for x in contexts))
        distractors = rng.permutation(sequences)
        distractors[..., :4] += sequence[0, :4] - distractors[:, :1, :4]
        distractors = distractors[
            np.linalg.norm(distractors[:, -1, :3] - sequence[-1, :3], axis=1) > _POSITION_TOLERANCE
        ]
        candidates = torch.from_numpy(
            np.concatenate([sequence[None], distractors[: _CANDIDATE_COUNT - 1]])
        )
        frames = np.argsort(np.abs(times - times[end]), kind="stable")[:_CANDIDATE_COUNT]

        # Rows: the candidate action sequences, then the action-blind prediction. Columns: frames.
        predicted = torch.cat(
            [
                cape(context, candidates[:, :1], candidates[:, 1:])[:, -1],
                cape.predict_without_actions(context),
            ]
        )
        distances = {"embedding": 1 - predicted @ latents[frames].T}
        distances["model"] = CostWeights().embedding * distances["embedding"]
        if model.config.has_depth:
            predicted_objects = _predict_object_positions(
                model, candidates, objects[start], bool(path.is_grasping_at(times[start]))
            )
            observed = torch.tensor(rows["hand"][frames])
            hand = (torch.cat([candidates[:, -1], candidates[:1, 0]])[:, None, :3] - observed).norm(
                dim=2
            )
            distances["model"] += HAND_WEIGHT * hand.nan_to_num(2 * _MAX_ERROR)
            distances["model"] += TARGET_OBJECT_WEIGHT * torch.stack(
                [_compute_chamfer_distance(predicted_objects, objects[f]) for f in frames], 1
            )

        is_correct = (
            np.linalg.norm(hand_positions[frames] - hand_positions[end], axis=1)
            < _POSITION_TOLERANCE
        )
        for predictor, matrix in distances.items():
            outcomes["retrieval", predictor].append(is_correct[matrix[0].argmin()])
            outcomes["matching", predictor].append(float((matrix[0, 0] < matrix[1:-1, 0]).all()))
        outcomes["retrieval", "blind"].append(is_correct[distances["model"][-1].argmin()])
        outcomes["retrieval", "chance"].append(is_correct.mean())
        for predictor in ("blind", "chance"):  # without actions, all candidates tie
            outcomes["matching", predictor].append(1 / len(candidates))


def _predict_object_positions(
    model: WorldModel, sequences: Tensor, objects: Tensor, is_grasping: bool
) -> Tensor:
    """Return [N + 1, K, 3] object positions: after each of N action sequences, then unchanged."""
    if not len(objects):
        return objects.expand(len(sequences) + 1, -1, -1)
    repeated = sequences.repeat_interleave(len(objects), 0)
    positions = objects.repeat(len(sequences), 1)[:, None]
    height = positions[..., 2:] - model.network.object_detector.table
    attributes = torch.cat([height, torch.full_like(height, is_grasping)], dim=2)
    displacements = model.network.push_dynamics(
        repeated[:, :1], repeated[:, 1:], positions, attributes
    ).displacements[-1][:, -1]
    return torch.cat([objects + displacements.view(len(sequences), -1, 3), objects[None]])


def _compute_chamfer_distance(predicted: Tensor, observed: Tensor) -> Tensor:
    """Return the mean distance from each observed object to the nearest predicted one."""
    if not (len(observed) and predicted.shape[1]):
        return torch.zeros(len(predicted))
    return torch.cdist(predicted, observed[None]).amin(1).clamp(max=_MAX_ERROR).mean(1)
