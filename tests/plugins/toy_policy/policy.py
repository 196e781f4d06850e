import numpy as np
import torch
from torch import nn

from perception.engines.network import Network
from perception.geometry import displace_pose
from perception.policies.checkpoint import Model
from perception.policies.instruction_policy import InstructionPolicy
from perception.policies.modules.layers import make_mlp
from perception.types import ActionChunk
from perception.vision.encoder import compute_sample_tokens
from perception.vision.scene import HAND_FIELDS, make_hand_vector
from toy_policy.config import ToyConfig

SCALE = 0.1  # m per unit of the network's inputs and outputs


class ToyNetwork(nn.Module):
    def __init__(self, config):
        super().__init__()
        size = config.hidden_size
        self.embed_features = nn.Linear(config.channels, 4)
        self.head = make_mlp(4 + HAND_FIELDS, size, size, 4 * config.horizon)

    def forward(self, features, hand):
        """[B, tokens, D] and [B, HAND_FIELDS] to [B, H, 4]: translations and gripper widths."""
        inputs = torch.cat([self.embed_features(features.mean(1)), hand / SCALE], dim=1)
        return (SCALE * self.head(inputs).unflatten(1, (-1, 4)),)


class ToyModel(Model):
    config_class, network_class = ToyConfig, ToyNetwork


class ToyPolicy(InstructionPolicy):
    model_class = ToyModel

    def __init__(self, model, camera_count, runtime):
        super().__init__(model, camera_count, runtime)
        self.engine = runtime.load(self.build_networks(model, camera_count)[0])

    @classmethod
    def build_networks(cls, model, camera_count):
        samples = compute_sample_tokens(model.config.encoder, model.config.memory, camera_count)
        return [Network("toy", model.network, list(map(build_inputs, samples)), check_parity)]

    def predict_action_chunk(self, tokens):
        actions = self.engine(*build_inputs(tokens))[0][0].cpu().numpy()
        poses = displace_pose(tokens.hand.pose, actions[:, :3], np.zeros((len(actions), 3)))
        return ActionChunk(tokens.stamp_ns, self.times, poses, actions[:, 3].clip(min=0))


def build_inputs(tokens):
    hand = make_hand_vector(tokens.hand.pose, tokens.hand.width, tokens.hand.width_rate)
    features = tokens.features.flatten(0, 1)
    return features[None], torch.from_numpy(hand).to(features.device)[None]


def check_parity(outputs, reference):
    error = (outputs[0] - reference[0]).abs().max()
    return None if error < 0.002 else f"actions differ by {1000 * error:.1f} mm"
