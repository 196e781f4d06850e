"""The interface between an architecture and the pipeline, the node and the evaluators."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np
import torch

from perception.config.rig import Rig, load_rig
from perception.engines.cuda_stream import CudaStream
from perception.engines.network import Engine, Network
from perception.engines.runtime import Runtime
from perception.policies.checkpoint import Model
from perception.policies.config import ModelConfig
from perception.policies.hold import Hold, HoldReason
from perception.policies.hold_latch import HoldLatch
from perception.types import ActionChunk, Frame
from perception.vision.tokens import Tokens

GoalT = TypeVar("GoalT")


@dataclass(frozen=True)
class PolicyContext:
    """Where a policy runs, and the user's options for it."""

    camera_count: int
    runtime: Runtime
    rig: Rig = field(default_factory=load_rig)
    instruction: str | None = None
    guide: Path | None = None  # a policy that provides a planner's initial samples
    is_live: bool = False  # if False, results must not depend on the wall clock


class Policy(ABC):
    """Maps tokens to action chunks. Callers call the object, which adds the safety behaviour."""

    model_class: ClassVar[type[Model[Any, Any]]]
    is_slow: ClassVar[bool] = False  # if True, the node runs it at low priority and skips frames

    engine: Engine  # of the network that runs on every frame

    def __init__(self, model: Model[Any, Any], camera_count: int, runtime: Runtime) -> None:
        self.config: ModelConfig = model.config
        self.camera_count, self.runtime = camera_count, runtime
        self.is_enabled = True  # whether the arm follows the chunks; safe to set from any thread
        self.hold: Hold | None = None  # set if the last chunk was a hold
        self.hold_latch = HoldLatch()
        encoder = self.config.encoder
        # [V, N·G] for the last frame, shown in reports; zero if the policy has none
        self.heatmap = torch.zeros(camera_count, encoder.patches * encoder.grid**2)
        self.streams: list[CudaStream] = []  # that `doctor` checks for races
        self._episode_id: int | None = None
        self._must_resume = False

    @classmethod
    def from_context(cls, model: Model[Any, Any], context: PolicyContext) -> Self:
        return cls(model, context.camera_count, context.runtime)

    @classmethod
    @abstractmethod
    def build_networks(cls, model: Any, camera_count: int) -> list[Network]:
        """Every network that the policy loads on an engine, for `perception build`."""

    @abstractmethod
    def predict_action_chunk(self, tokens: Tokens) -> ActionChunk | Hold:
        """Called at least for every frame that enters the memory bank, unless `is_slow`."""

    def reset(self) -> None:
        """Starts a new episode, with the same instruction or goals."""
        self.hold_latch.reset()

    def resume(self) -> None:
        """An operator has moved the arm and handed it back. Drop any queued actions here."""
        self.hold_latch.reset()

    def request_resume(self) -> None:
        """Calls `resume` before the next frame. Safe to call from another thread."""
        self._must_resume = True

    def get_status(self) -> tuple[str, dict[str, Any]]:
        """A message and values for the node's diagnostics. Called from another thread."""
        return "running", {}

    @property
    def refusal(self) -> Hold | None:
        """Set as soon as an instruction is refused, before the next frame."""
        return None

    @property
    def hold_reason(self) -> HoldReason | None:
        return self.hold.reason if self.hold else None

    @property
    def is_latched(self) -> bool:
        """Whether it holds until another instruction, goal or episode."""
        return self.hold_latch.latched_hold is not None

    def __call__(self, tokens: Tokens) -> ActionChunk:
        if tokens.memory.episode_id != self._episode_id:
            self._episode_id = tokens.memory.episode_id
            self.reset()
        if self._must_resume:
            self._must_resume = False
            self.resume()
        self.hold_latch.is_enabled = self.is_enabled
        result = self._select_result(tokens)
        if isinstance(result, ActionChunk) and not _is_valid_chunk(result):
            result = Hold(HoldReason.INVALID_OUTPUT)
        hold = result if isinstance(result, Hold) else None
        if hold and hold.reason in (HoldReason.NO_INSTRUCTION, HoldReason.NO_GOAL):
            self.hold = hold  # the next instruction or goal ends it, so it needs no latch
        else:
            self.hold = self.hold_latch.update(tokens.stamp_ns, hold)
        if self.hold or isinstance(result, Hold):
            return ActionChunk.make_hold(tokens.stamp_ns)
        return result

    def _select_result(self, tokens: Tokens) -> ActionChunk | Hold:
        return self.predict_action_chunk(tokens)


class GoalPolicy(Policy, Generic[GoalT]):
    """A policy that reaches goal images in order. These methods are safe in any thread."""

    def __init__(self, model: Model[Any, Any], camera_count: int, runtime: Runtime) -> None:
        super().__init__(model, camera_count, runtime)
        self.hold_latch = HoldLatch("send a new goal")
        self.hold = Hold(HoldReason.NO_GOAL)
        self._requested_goals: tuple[GoalT, ...] | Hold = self.hold

    @abstractmethod
    def encode_goal(self, source: Sequence[Frame] | Tokens) -> GoalT:
        """Raises PerceptionError if the images cannot be a goal."""

    @property
    def goals(self) -> tuple[GoalT, ...]:
        return () if isinstance(goals := self._requested_goals, Hold) else goals

    def set_goals(self, goals: Sequence[GoalT]) -> None:
        """Raises PerceptionError for a goal that cannot be reached."""
        self._requested_goals = tuple(goals) or Hold(HoldReason.NO_GOAL)

    def set_goal_images(self, goal_images: Sequence[Sequence[Frame]]) -> None:
        """Each goal has a frame from each of one or more cameras."""
        self.set_goals([self.encode_goal(frames) for frames in goal_images])

    def reject_goals(self, message: str) -> None:
        """Clears the goals, and holds with `message`."""
        self._requested_goals = Hold(HoldReason.NO_GOAL, message)


def _is_valid_chunk(chunk: ActionChunk) -> bool:
    """An empty chunk would stop the arm without the latch, so a policy must return a `Hold`."""
    return all(x.size and np.isfinite(x).all() for x in (chunk.times, chunk.poses, chunk.widths))
