"""What an episode needs from a policy, and the adapter for the stack's own models."""

from abc import ABC, abstractmethod

from benchmarks.meta_world.conversions import (
    compute_setpoint_displacement,
    convert_chunk_to_action,
)
from benchmarks.meta_world.tasks import INSTRUCTIONS
from benchmarks.meta_world.waypoint_policy import compute_servo_displacement
from perception.engines.runtime import choose_runtime
from perception.policies.factory import load_model
from perception.policies.pipeline import create_pipeline


class Agent(ABC):
    hold_reason = None  # of the last action, if that was a hold
    is_latched = False  # whether it holds for the rest of the episode, whatever it observes

    @abstractmethod
    def reset(self, task):
        """Starts an episode."""

    @abstractmethod
    def select_action(self, observation, state):
        """Returns Meta-World's action for the next `ACTION_REPEAT` steps."""


class ModelAgent(Agent):
    """Runs a model directory through the stack's inference pipeline."""

    def __init__(self, model_directory):
        model = load_model(model_directory, "policy")
        self._pipeline = create_pipeline(model, 1, choose_runtime())
        is_waypoint = model.config.architecture == "waypoint"
        self._compute_displacement = (
            compute_servo_displacement if is_waypoint else compute_setpoint_displacement
        )

    def reset(self, task):
        self._pipeline.reset()
        self._pipeline.policy.set_instruction(INSTRUCTIONS[task])
        self._action = None

    def select_action(self, observation, state):
        chunk, policy = self._pipeline(observation), self._pipeline.policy
        self.hold_reason, self.is_latched = policy.hold_reason, policy.is_latched
        self._action = convert_chunk_to_action(
            chunk, state, self._action, self._compute_displacement
        )
        return self._action
