"""Why a policy holds the arm still."""

from dataclasses import dataclass
from enum import Enum


class HoldReason(Enum):
    """Each value is the default status message."""

    NO_INSTRUCTION = "there is no instruction"
    NO_GOAL = "there is no goal"
    DONE = "the task is done"
    REACHED = "the goal is reached"
    STUCK = "stuck"
    SCENE_MISMATCH = "it has done what it can, but the scene differs from the goal"
    UNCONFIRMED = "the goal cannot be confirmed: no camera measures the scene"
    VERIFYING = "comparing the scene with the goal"
    TARGET_NOT_FOUND = "the target is not found: the next waypoint is not in view"
    UNFAMILIAR_SCENE = "the target is not in view, or the scene is unlike the training data"
    NO_DEPTH = "the cameras give no depth"
    INVALID_OUTPUT = "the network's output is not finite"
    WAITING_FOR_SERVER = "waiting for the policy server's reply"
    SERVER_FAULT = "the policy server has failed"
    NOT_IN_CONTROL = "the arm is disabled, or an operator controls it"

    @property
    def is_success(self) -> bool:
        return self in (HoldReason.DONE, HoldReason.REACHED)

    @property
    def is_final(self) -> bool:
        """Whether the task has ended, successfully or not."""
        failures = HoldReason.STUCK, HoldReason.SCENE_MISMATCH, HoldReason.UNCONFIRMED
        return self.is_success or self in failures


@dataclass(frozen=True)
class Hold:
    reason: HoldReason
    message: str = ""  # for the operator, instead of the reason's default

    def __str__(self) -> str:
        return self.message or self.reason.value
