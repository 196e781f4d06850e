"""LeRobot's ACT at its default size, served over a pipe: it needs an older PyTorch than ours."""

import sys
import time
from multiprocessing.connection import Connection

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from lerobot.configs.types import FeatureType, PolicyFeature
from lerobot.policies.act.configuration_act import ACTConfig
from lerobot.policies.act.modeling_act import ACTPolicy
from safetensors.torch import load_file

CHUNK_SIZE, BATCH_SIZE = 20, 8  # the paper's two seconds, at 10 Hz; and LeRobot's default
LEARNING_RATE = 1e-4  # ten times LeRobot's, which is meant for 100,000 steps
_MEAN, _STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])


class ActServer:
    def __init__(self, path):
        data = {name: torch.from_numpy(x) for name, x in np.load(path).items()}
        self.images, self.states, self.actions, self.episode_ends = data.values()
        self.statistics = [(x.mean(0), x.std(0) + 1e-6) for x in (self.states, self.actions)]
        height, width = self.images.shape[1:3]
        config = ACTConfig(
            input_features={
                "observation.images.front": PolicyFeature(FeatureType.VISUAL, (3, height, width)),
                "observation.state": PolicyFeature(FeatureType.STATE, self.states.shape[1:]),
            },
            output_features={"action": PolicyFeature(FeatureType.ACTION, self.actions.shape[1:])},
            chunk_size=CHUNK_SIZE,
            n_action_steps=CHUNK_SIZE,
            pretrained_backbone_weights=None,
            device="cpu",
        )
        torch.manual_seed(0)
        self.policy = ACTPolicy(config)
        weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
        assert not self.policy.model.backbone.load_state_dict(weights, strict=False).missing_keys
        groups = self.policy.get_optim_params()
        self.optimizer = torch.optim.AdamW(groups, LEARNING_RATE, weight_decay=1e-4, fused=True)
        self.steps, self.seconds = 0, 0.0

    def train(self, cpu_time_budget):
        """Trains until `cpu_time_budget` CPU seconds are spent in total. Returns the step count."""
        self.policy.train()
        while self.seconds < cpu_time_budget:
            start = time.process_time()
            indices = torch.randint(len(self.images), (BATCH_SIZE,))
            action_indices, episode_ends = (
                indices[:, None] + torch.arange(CHUNK_SIZE),
                self.episode_ends[indices, None],
            )
            mean, std = self.statistics[1]
            batch = self._build_batch(self.images[indices], self.states[indices])
            batch["action"] = (self.actions[action_indices.minimum(episode_ends - 1)] - mean) / std
            batch["action_is_pad"] = action_indices >= episode_ends
            self.optimizer.zero_grad()
            with torch.autocast("cpu", enabled=torch.cpu._is_avx512_bf16_supported()):
                loss = self.policy(batch)[0]
            loss.backward()
            torch.nn.utils.clip_grad_norm_(self.policy.parameters(), 10)
            self.optimizer.step()
            self.steps = self.steps + 1
            self.seconds = self.seconds + time.process_time() - start
        return self.steps

    def select_action(self, image, state):
        """Returns an action chunk and the inference time in seconds."""
        start, (mean, std) = time.perf_counter(), self.statistics[1]
        images = torch.frombuffer(bytearray(image), dtype=torch.uint8).view_as(self.images[:1])
        chunk = self.policy.predict_action_chunk(self._build_batch(images, torch.tensor([state])))
        return (chunk[0] * std + mean).tolist(), time.perf_counter() - start

    def _build_batch(self, images, states):
        mean, std = self.statistics[0]
        pixels = ((images / 255 - _MEAN) / _STD).permute(0, 3, 1, 2)
        return {"observation.images.front": pixels, "observation.state": (states - mean) / std}


if __name__ == "__main__":
    pipe, server = Connection(int(sys.argv[2])), ActServer(sys.argv[1])
    while (request := pipe.recv()) is not None:
        pipe.send(getattr(server, request[0])(*request[1:]))
