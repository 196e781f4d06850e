"""A predictor like DINO-WM (Zhou et al.): an autoregressive ViT over all patches.

Its weights are random, since only its latency is measured. It has the paper's six blocks of 16
heads and 2,048 hidden units, but one frame of context where the paper has up to three.
"""

import torch
from torch import nn

from perception.vision.vit import TransformerBlock

_ACTION_EMBEDDING_SIZE = 16


class DensePredictor(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.embed = nn.Linear(5, _ACTION_EMBEDDING_SIZE)
        self.blocks = nn.Sequential(
            *(TransformerBlock(channels + _ACTION_EMBEDDING_SIZE, 16, 2048, 1e-5) for _ in range(6))
        )

    @torch.inference_mode()
    def forward(self, actions, features, goal):
        state = features.expand(len(actions), -1, -1)
        for action in self.embed(actions).unbind(1):
            tiled = action[:, None].expand(-1, state.shape[1], -1)
            state = self.blocks(torch.cat([state, tiled], dim=2))[..., :-_ACTION_EMBEDDING_SIZE]
        return (state - goal).square().mean((1, 2))
