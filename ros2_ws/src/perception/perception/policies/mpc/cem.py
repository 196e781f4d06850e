"""The cross-entropy method (CEM) over action sequences. It never synchronises with the device."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

# action sequences per engine call; more samples run as consecutive batches, in the same memory
BATCH_SIZE = 64

_ELITE_COUNT = 8
# in cost units; low, so that the mean does not fall between the elites of two basins
_TEMPERATURE = 0.005
_CORRELATION = 0.8  # between the noise of consecutive steps
# per action field
_MIN_STD, _MAX_STD = (0.006, 0.006, 0.003, 0.03, 0.2), (0.04, 0.04, 0.02, 0.3, 0.3)
_MAX_STEP_LENGTH = 0.5  # m


@dataclass(frozen=True)
class CemBudget:
    sample_count: int = BATCH_SIZE  # per iteration
    iteration_count: int = 4
    timeout: float = math.inf  # seconds, after which the best sample so far is returned


class CemSolver:
    """Optimises action sequences [N, H, 5]. The elites of one call warm-start the next."""

    def __init__(self, horizon: int, bounds: Tensor, seed: int = 0) -> None:
        """`bounds` [2, 5] holds the lower and upper limit of each action field."""
        self._bounds, device = bounds, bounds.device
        self.generator = torch.Generator(device).manual_seed(seed)
        steps = torch.arange(horizon, device=device)
        self._noise_cholesky = torch.linalg.cholesky(
            _CORRELATION ** (steps - steps[:, None]).abs().float()
        )
        self._min_std, self._max_std = (
            torch.tensor(x, device=device) for x in (_MIN_STD, _MAX_STD)
        )
        self._noise_scales = torch.logspace(-1, 0.2, BATCH_SIZE, device=device)[:, None, None]
        self.elites = torch.empty(0, horizon, 5, device=device)

    def optimize(
        self,
        cost_function: Callable[[Tensor], Tensor],
        start: Tensor,
        initial_samples: Tensor,
        budget: CemBudget,
    ) -> tuple[Tensor, Tensor]:
        """Returns the best action sequence from `start` [5], and its cost."""
        deadline = time.perf_counter() + budget.timeout
        seed_samples = torch.cat([self.elites, initial_samples])[:BATCH_SIZE]
        mean, std = seed_samples[0], self._min_std
        elites, costs = seed_samples[:0], start[:0]
        for _ in range(budget.iteration_count):
            for _ in range(math.ceil(budget.sample_count / BATCH_SIZE)):
                actions = torch.cat(
                    [seed_samples, self._sample_actions(mean, std)[len(seed_samples) :]]
                )
                actions, seed_samples = self._clamp_actions(actions, start), seed_samples[:0]
                costs = torch.cat([costs, cost_function(actions).nan_to_num(math.inf)])
                costs, order = costs.topk(_ELITE_COUNT, largest=False)
                self.elites = elites = torch.cat([elites, actions])[order]
                if time.perf_counter() > deadline:
                    return elites[0], costs[0]
            weights = (-costs / _TEMPERATURE).softmax(0)[:, None, None]
            mean = (weights * elites).sum(0)
            variance = (weights * (elites - mean).square()).sum(0)
            std = variance.sqrt().clamp(self._min_std, self._max_std)
        return elites[0], costs[0]

    def shift_elites(self) -> None:
        """Drops each elite's first action, once it has been executed, and repeats its last."""
        self.elites = torch.cat([self.elites[:, 1:], self.elites[:, -1:]], dim=1)

    def reset(self) -> None:
        self.elites = self.elites[:0]

    def _sample_actions(self, mean: Tensor, std: Tensor) -> Tensor:
        white_noise = torch.randn(
            BATCH_SIZE, *mean.shape, generator=self.generator, device=mean.device
        )
        noise: Tensor = self._noise_cholesky @ white_noise
        return mean + noise * (self._noise_scales * std)

    def _clamp_actions(self, actions: Tensor, start: Tensor) -> Tensor:
        deltas = actions[..., :3].diff(dim=1, prepend=start[:3].expand(len(actions), 1, 3))
        positions = start[:3] + (
            deltas * _MAX_STEP_LENGTH / deltas.norm(dim=2, keepdim=True).clamp(_MAX_STEP_LENGTH)
        ).cumsum(1)
        lower, upper = self._bounds
        clamped: Tensor = torch.cat([positions, actions[..., 3:]], dim=2).clamp(lower, upper)
        return clamped
