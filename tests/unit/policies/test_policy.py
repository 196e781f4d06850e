"""The safety behaviour that the base classes add to any subclass."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from torch import nn

from perception.policies.checkpoint import Model
from perception.policies.config import PolicyConfig
from perception.policies.hold import Hold, HoldReason
from perception.policies.instruction_policy import InstructionPolicy
from perception.policies.language.config import build_language_config
from perception.types import SECOND, ActionChunk
from perception.vision.config import EncoderConfig, MemoryConfig

INSTRUCTIONS = ["open the drawer", "put the red cube in the tray"]
MOTION = ActionChunk(0, np.array([0.1]), np.eye(4)[None], np.array([0.08]))


class ScriptedPolicy(InstructionPolicy):
    result, reset_count = MOTION, 0

    @classmethod
    def build_networks(cls, model, camera_count):
        return []

    def predict_action_chunk(self, tokens):
        return self.result

    def reset(self):
        super().reset()
        self.reset_count += 1


@pytest.fixture
def policy():
    config = PolicyConfig(
        architecture="scripted",
        encoder=EncoderConfig(),
        channels=8,
        memory=MemoryConfig(),
        language=build_language_config(INSTRUCTIONS),
    )
    policy = ScriptedPolicy(Model(config, nn.Identity()), 1, None)
    policy.set_instruction(INSTRUCTIONS[0])
    return policy


def is_moving(policy, seconds=0, episode_id=1):
    memory = SimpleNamespace(episode_id=episode_id)
    return len(policy(SimpleNamespace(stamp_ns=seconds * SECOND, memory=memory)).times) > 0


def latch_hold(policy, result):
    policy.result = result
    assert not any(is_moving(policy, seconds) for seconds in range(5))
    policy.result = MOTION
    assert not is_moving(policy, 5)


def test_new_episode_id_calls_reset_once(policy):
    counts = []
    for seconds, episode_id in enumerate([7, 7, 3, 3, 7]):
        assert is_moving(policy, seconds, episode_id)
        counts.append(policy.reset_count)
    assert counts == [1, 1, 2, 2, 3]


@pytest.mark.parametrize("field", ["times", "poses", "widths"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_chunk_holds(policy, field, value):
    policy.result = replace(MOTION, **{field: getattr(MOTION, field) + value})
    assert not is_moving(policy)
    assert policy.hold_reason is HoldReason.INVALID_OUTPUT


def test_empty_chunk_does_not_bypass_latch(policy):
    latch_hold(policy, ActionChunk.make_hold(0))
    assert policy.is_latched


def test_refusal_holds_whatever_subclass_predicts(policy):
    assert is_moving(policy, 0)
    policy.set_instruction("juggle the cubes")
    assert not is_moving(policy, 1)
    assert not is_moving(policy, 2, episode_id=2)
    assert (policy.hold_reason, policy.task) == (HoldReason.NO_INSTRUCTION, "")
    policy.set_instruction(INSTRUCTIONS[1])
    assert is_moving(policy, 3, episode_id=2)


def test_latch_survives_enabling_frame_gap_and_repeated_instruction(policy):
    latch_hold(policy, Hold(HoldReason.DONE))
    policy.is_enabled = False
    assert not is_moving(policy, 6)
    policy.is_enabled = True
    policy.set_instruction(INSTRUCTIONS[0].upper())
    assert not is_moving(policy, 100)
    assert policy.hold_reason is HoldReason.DONE


def test_hand_back_releases_latch_and_keeps_episode(policy):
    latch_hold(policy, Hold(HoldReason.TARGET_NOT_FOUND))
    policy.request_resume()
    assert is_moving(policy, 6)
    assert policy.reset_count == 1


def test_new_episode_or_instruction_releases_latch(policy):
    latch_hold(policy, Hold(HoldReason.TARGET_NOT_FOUND))
    assert is_moving(policy, 6, episode_id=2)
    latch_hold(policy, Hold(HoldReason.TARGET_NOT_FOUND))
    policy.set_instruction(INSTRUCTIONS[1])
    assert is_moving(policy, 6)
