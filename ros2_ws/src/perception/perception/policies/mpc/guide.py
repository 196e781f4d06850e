"""Loads the guide: a policy whose waypoints the planner adds to its initial samples."""

from typing import Protocol, runtime_checkable

from perception.errors import PerceptionError
from perception.geometry import Array
from perception.policies.factory import create_policy, load_model
from perception.policies.hold import Hold
from perception.policies.mpc.model import WorldModel
from perception.policies.policy import PolicyContext
from perception.types import ActionChunk
from perception.vision.tokens import Tokens


@runtime_checkable
class Guide(Protocol):
    is_enabled: bool

    @property
    def refusal(self) -> Hold | None: ...

    def __call__(self, tokens: Tokens) -> ActionChunk: ...

    def get_remaining_waypoints(self, tokens: Tokens) -> Array: ...


def load_guide(world_model: WorldModel, context: PolicyContext) -> Guide | None:
    """An instruction alone selects the shipped policy. Returns None if both are unset."""
    if context.guide is None and not context.instruction:
        return None
    model, config = load_model(context.guide, "policy"), world_model.config
    if (model.config.encoder, model.config.memory) != (config.encoder, config.memory):
        raise PerceptionError("The guide and the world model must be trained on the same tokens.")
    guide = create_policy(model, context)
    if not isinstance(guide, Guide):
        raise PerceptionError(f"A {model.config.architecture} policy predicts no waypoints.")
    if guide.refusal:
        raise PerceptionError(f"The guide policy rejects the instruction: {guide.refusal}.")
    guide.is_enabled = False  # its holds do not stop the arm
    return guide
