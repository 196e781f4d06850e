"""No waypoints: the same tokens, point encoder and memory attention, trained on actions only."""

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn

from benchmarks.ablations.baseline import BaselineVariant
from perception.engines.runtime import choose_runtime
from perception.geometry import compute_rotation_vector
from perception.policies.checkpoint import WEIGHTS_FILE
from perception.policies.config import read_config
from perception.policies.modules.layers import compute_finger_features, make_mlp
from perception.policies.modules.surfaces import mask_hand_points
from perception.policies.waypoint.config import WaypointConfig
from perception.policies.waypoint.instruction_parser import EMBEDDING_SIZE
from perception.policies.waypoint.memory_attention import SUMMARY_SHAPE
from perception.policies.waypoint.model import WaypointModel
from perception.policies.waypoint.network import PolicyNetwork
from perception.policies.waypoint.policy import make_action_chunk
from perception.policies.waypoint.training.action_loss import compute_action_loss
from perception.policies.waypoint.training.grounding_loss import attend_to_memory
from perception.policies.waypoint.training.keypoint_loss import fit_statistics
from perception.policies.waypoint.training.views import ViewDataset
from perception.training.trainer import flush_denormals
from perception.types import DEFAULT_STEP_SECONDS, SECOND
from perception.vision.pipeline import VisionPipeline
from perception.vision.scene import (
    Scene,
    compute_patch_summaries,
    get_camera_viewpoints,
    make_hand_vector,
    unpack_hand,
)

_HEAD_COUNT, _BATCH_SIZE = 4, 24
_STEP_MULTIPLIER = 1.5  # steps per keypoint detector step, since no other module is trained


class _DirectActionNetwork(nn.Module):
    """Attention pools the points and their features, and an MLP regresses an action chunk."""

    def __init__(self, config):
        super().__init__()
        policy_network = PolicyNetwork(config)
        self.memory_attention, self.keypoint_detector = (
            policy_network.memory_attention,
            policy_network.keypoint_detector,
        )
        # One for each of the two training instructions.
        self.instruction_embeddings = nn.Parameter(torch.randn(2, _HEAD_COUNT, EMBEDDING_SIZE))
        self.action_head = make_mlp(_HEAD_COUNT * 22 + 16, 256, 256, 256, config.horizon * 7)

    def forward(self, scene, embedding, end_effector_states):
        heatmap, (_, position, gripper_state) = (
            self.keypoint_detector.compute_heatmap(scene, embedding),
            unpack_hand(end_effector_states),
        )
        weights = heatmap.logits.softmax(2)
        displacement = weights @ heatmap.points - position[:, None]
        pooled = torch.cat(
            [5 * displacement, (displacement / 0.03).tanh(), weights @ heatmap.cells], dim=2
        ).flatten(1)
        outputs = self.action_head(
            torch.cat(
                [pooled, end_effector_states[:, :12], compute_finger_features(gripper_state)], dim=1
            )
        )
        return outputs.unflatten(1, (-1, 7)) * outputs.new_tensor([0.05] * 3 + [0.1] * 3 + [3])


class DirectActionVariant(BaselineVariant):
    def train(self, config, examples, trainer, steps, output_directory):
        network = _DirectActionNetwork(config)
        views = ViewDataset(examples, config.waypoints, torch.device("cpu"))
        fit_statistics(network.keypoint_detector, views)
        time_offsets = DEFAULT_STEP_SECONDS * np.arange(1, config.horizon + 1)
        actions = views.to_tensor(
            np.concatenate([_compute_action_targets(episode, time_offsets) for episode in examples])
        )
        is_second_instruction = np.array(
            [episode.instruction != config.language.example for episode in examples]
        )

        def compute_loss(rng):
            indices = rng.integers(len(views), size=_BATCH_SIZE)
            embedding = network.instruction_embeddings[
                is_second_instruction[views.episode[indices]].astype(int)
            ]
            embedding = network.memory_attention.complete_embedding(
                embedding, attend_to_memory(network.memory_attention, views, indices)
            )
            predicted = network(
                views.load_scene(indices), embedding, views.to_tensor(views.hand_states[indices])
            )
            return compute_action_loss(predicted, actions[indices])

        with flush_denormals():
            trainer.fit("direct policy", network, compute_loss, round(_STEP_MULTIPLIER * steps))
        WaypointModel(config, network).save(output_directory)

    def load(self, directory):
        self.config = config = read_config(directory, WaypointConfig)
        self.network = _DirectActionNetwork(config).requires_grad_(False)
        self.network.load_state_dict(load_file(directory / WEIGHTS_FILE))
        self.vision = VisionPipeline(config.encoder, config.memory, 1, choose_runtime("openvino"))

    def start_episode(self, episode, seed):
        self.vision.encoder.memory_bank.clear()
        is_second_instruction = episode.task.instruction != self.config.language.example
        self.embedding, self.memory_features = (
            self.network.instruction_embeddings[int(is_second_instruction)][None],
            {},
        )

    def select_action(self, observation):
        network = self.network
        tokens = self.vision(observation)
        end_effector = observation.hand
        view = tokens.features, tokens.points, tokens.valid, tokens.colors
        self.memory_features[tokens.stamp_ns] = network.memory_attention.summarize_view(
            compute_patch_summaries(*view[1:])
        )[0]
        past_stamps_ns = tokens.memory.past_stamps_ns
        memory_features = torch.stack(
            [
                self.memory_features.get(ns, torch.zeros(SUMMARY_SHAPE))
                for ns in past_stamps_ns.tolist()
            ]
        )
        ages = (tokens.stamp_ns - past_stamps_ns) / SECOND
        embedding = network.memory_attention.complete_embedding(
            self.embedding, network.memory_attention(memory_features[None], ages[None])
        )
        end_effector_states = torch.from_numpy(
            make_hand_vector(end_effector.pose, end_effector.width, end_effector.width_rate)
        )[None]
        usable = mask_hand_points(tokens.points, tokens.valid, end_effector_states)
        scene = Scene(
            *view[:2], usable, tokens.colors, torch.from_numpy(get_camera_viewpoints(tokens))
        )
        actions = network(scene, embedding, end_effector_states)[0].double().numpy()
        return make_action_chunk(
            tokens, DEFAULT_STEP_SECONDS * np.arange(1, len(actions) + 1), actions
        )


def _compute_action_targets(example, time_offsets):
    times, demonstration = example.features.times, example.demonstration
    target_times = times[:, None] + time_offsets
    current_poses, target_poses = (
        demonstration.motion.interpolate_pose(times)[:, None],
        demonstration.motion.interpolate_pose(target_times),
    )
    parts = [
        (target_poses - current_poses)[..., :3, 3],
        compute_rotation_vector(current_poses, target_poses),
        demonstration.is_closed(target_times)[..., None],
    ]
    return np.concatenate(parts, axis=2)
