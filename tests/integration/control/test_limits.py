"""The supervisor's limits under random action chunks."""

from contextlib import suppress
from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perception.errors import PerceptionError
from perception.robots.franka import FR3
from perception.types import ActionChunk
from support.supervisor_harness import SupervisorHarness, make_constant_policy, make_joint_policy


@settings(max_examples=10)
@given(st.sampled_from(["fr3", "panda"]), st.sampled_from([0.15, 0.35, 1.0]), st.integers(0, 9999))
def test_supervisor_respects_limits_with_random_chunks(robot, speed, seed):
    run_random_chunks(SupervisorHarness(robot=robot, speed=speed), seed, 5)


@pytest.mark.parametrize(("robot", "speed"), [("fr3", 0.15), ("panda", 0.35), ("fr3", 1.0)])
def test_supervisor_respects_limits_with_random_joint_chunks(robot, speed):
    speeds = run_random_chunks(SupervisorHarness(robot=robot, speed=speed), 0, 20, 90, True)
    assert (speeds > 0.01).mean() > 1 / 3


def test_supervisor_respects_limits_and_keep_out_over_million_samples():
    box = {"min": (0.45, -0.1, 0), "max": (0.6, 0.1, 0.25)}
    samples = moving = 0
    for seed, (robot, speed) in enumerate(product(("fr3", "panda"), (0.15, 0.35, 1.0))):
        harness = SupervisorHarness(robot=robot, speed=speed, keep_out={"pillar": box})
        speeds = run_random_chunks(harness, seed, 168, period_ms=90)
        samples = samples + len(harness.path)
        moving = moving + (speeds > 0.01).sum()
        points = np.concatenate(
            [FR3.compute_surface_points(q, False, 20)[0] for q in harness.path[::200]]
        )
        assert not ((points > box["min"]) & (points < box["max"])).all(1).any()
        assert points[:, 2].min() > -0.006
    assert samples > 1_000_000
    assert moving > samples / 3


def run_random_chunks(harness, seed, seconds, period_ms=21, uses_joints=False):
    """Asserts the limits, and returns the hand's speeds."""
    rng = np.random.default_rng(seed)
    while len(harness.path) < 1000 * seconds:
        reach = 10 ** rng.uniform(-2, 1)
        predict_chunk = make_constant_policy(
            reach * rng.normal(size=3), min(reach, 2) * rng.normal(size=3)
        )
        if uses_joints:
            predict_chunk = make_joint_policy(min(10 * reach, 2) * rng.uniform(-1, 1, 7))
        duration = rng.choice([0.02, 0.1, 0.5, 1.5])
        delivery_ms = int(rng.integers(20))
        predict_chunk = ActionChunk.make_hold if rng.random() < 0.2 else predict_chunk
        harness.run(duration, predict_chunk, delivery_ms=delivery_ms, period_ms=period_ms)
        with suppress(PerceptionError):
            harness.supervisor.enable(harness.now)
    harness.supervisor.disable("test")
    harness.run(1, ActionChunk.make_hold)
    harness.assert_within_limits()
    speeds = harness.compute_hand_speeds()
    assert speeds.max() < 1.25 * harness.rig.speed
    assert speeds[-1] == 0
    return speeds
