"""Every stage from an observation to an action chunk, in one process and without ROS 2."""

from typing import Any, Generic, TypeVar

from perception.engines.runtime import Runtime
from perception.policies.checkpoint import Model
from perception.policies.factory import create_policy
from perception.policies.policy import Policy, PolicyContext
from perception.types import ActionChunk, Observation
from perception.vision.pipeline import VisionPipeline

PolicyT = TypeVar("PolicyT", bound=Policy)


class InferencePipeline(Generic[PolicyT]):
    def __init__(self, policy: PolicyT) -> None:
        config, self.policy = policy.config, policy
        self.vision = VisionPipeline(
            config.encoder, config.memory, policy.camera_count, policy.runtime
        )

    def __call__(self, observation: Observation) -> ActionChunk:
        return self.policy(self.vision(observation))

    def reset(self) -> None:
        """Starts a new episode."""
        self.vision.reset()
        self.policy.reset()


def create_pipeline(
    model: Model[Any, Any], camera_count: int, runtime: Runtime, instruction: str | None = None
) -> InferencePipeline[Any]:
    """For a model of any architecture, on the default rig."""
    context = PolicyContext(camera_count, runtime, instruction=instruction)
    return InferencePipeline(create_policy(model, context))
