import time

import torch
from hypothesis import given
from hypothesis import strategies as st

from perception.policies.mpc.cem import BATCH_SIZE, CemBudget, CemSolver

BOUNDS = torch.tensor([[0.2, -0.4, 0.01, -0.6, 0], [0.8, 0.4, 0.6, 0.6, 1]])
START = torch.tensor([0.4, 0, 0.3, 0, 0])


def run_cem(target, budget, seed=0, horizon=8, batches=None):
    def compute_cost(actions):
        if batches is not None:
            batches.append(actions)
        return (actions[..., :3] - torch.tensor(target)).norm(dim=2).mean(1)

    return CemSolver(horizon, BOUNDS, seed).optimize(
        compute_cost, START, START.expand(1, horizon, 5), budget
    )


@given(st.tuples(*[st.floats(-2, 2)] * 3), st.integers(1, 20))
def test_cem_samples_within_bounds_and_returns_best(target, horizon):
    _, cost = run_cem(
        target, CemBudget(iteration_count=5), horizon=horizon, batches=(batches := [])
    )
    actions = torch.cat(batches)
    assert ((actions >= BOUNDS[0]) & (actions <= BOUNDS[1])).all()
    assert cost == (actions[..., :3] - torch.tensor(target)).norm(dim=2).mean(1).min()


def test_cem_converges_and_is_deterministic_per_seed():
    runs = [run_cem((0.45, 0.05, 0.25), CemBudget(iteration_count=40), seed) for seed in (1, 1, 2)]
    assert runs[0][1] < 0.005
    assert torch.equal(runs[0][0], runs[1][0])
    assert not torch.equal(runs[0][0], runs[2][0])


def test_cem_splits_samples_into_fixed_size_batches():
    run_cem((0.5, 0, 0.2), CemBudget(sample_count=4096, iteration_count=1), batches=(batches := []))
    assert [len(actions) for actions in batches] == [BATCH_SIZE] * (4096 // BATCH_SIZE)


def test_cem_returns_best_sample_at_timeout(monkeypatch):
    monkeypatch.setattr(time, "perf_counter", lambda: len(batches))
    _, cost = run_cem(
        (0.5, 0, 0.2), CemBudget(iteration_count=1000, timeout=2.5), batches=(batches := [])
    )
    assert len(batches) == 3
    assert cost.isfinite()


def test_cem_never_synchronizes_with_device():
    """A meta tensor has no data, so any read on the host would raise."""
    cem, start = CemSolver(8, BOUNDS), START.to("meta")
    vars(cem).update({k: x.to("meta") for k, x in vars(cem).items() if torch.is_tensor(x)})
    action_sequence, _ = cem.optimize(
        lambda x: x.sum((1, 2)), start, start.expand(1, 8, 5), CemBudget()
    )
    assert action_sequence.shape == (8, 5)
