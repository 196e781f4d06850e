"""The base class of policies that follow instructions: matching, refusing and changing them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from perception.engines.runtime import Runtime
from perception.errors import PerceptionError
from perception.policies.checkpoint import Model
from perception.policies.config import PolicyConfig
from perception.policies.hold import Hold, HoldReason
from perception.policies.language.matcher import InstructionMatcher
from perception.policies.language.vocabulary import split_words
from perception.policies.policy import Policy, PolicyContext
from perception.types import SECOND, ActionChunk
from perception.vision.memory_bank import EMPTY_STAMP_NS
from perception.vision.tokens import Tokens

_RELEASE_DEBOUNCE_NS = SECOND // 4  # so that one misclassified frame does not count as a release


@dataclass(frozen=True)
class Instruction:
    task: str  # the trained task that the user's text was read as
    encoding: Any  # the network's input


class InstructionPolicy(Policy):
    """Holds unless the instruction means a trained task, whatever the subclass predicts."""

    config: PolicyConfig

    def __init__(self, model: Model[Any, Any], camera_count: int, runtime: Runtime) -> None:
        super().__init__(model, camera_count, runtime)
        self.times = self.config.memory.step * np.arange(1, self.config.horizon + 1)
        self.instruction: Instruction | None = None  # being executed; None until one is accepted
        self.is_carrying, self._last_carrying_ns = False, EMPTY_STAMP_NS
        self._acknowledged: Instruction | Hold | None = None  # `_requested` at the last frame
        self._requested: Instruction | Hold = Hold(HoldReason.NO_INSTRUCTION)
        self._words: list[str] | None = None  # of the accepted instruction

    @classmethod
    def from_context(cls, model: Model[Any, Any], context: PolicyContext) -> Self:
        policy = super().from_context(model, context)
        policy.set_instruction(context.instruction or policy.config.default_instruction or "")
        return policy

    def reset(self) -> None:
        super().reset()
        self.is_carrying, self._last_carrying_ns = False, EMPTY_STAMP_NS

    def start_instruction(self, instruction: Instruction) -> None:
        """Called before the first frame at which `instruction` is executed."""
        self.instruction = instruction

    def update_carrying(self, stamp_ns: int, is_carrying: bool) -> None:
        """While an object is carried to its target, a new instruction waits: it would drop it."""
        if is_carrying and self.instruction:
            self._last_carrying_ns = stamp_ns
        self.is_carrying = stamp_ns - self._last_carrying_ns < _RELEASE_DEBOUNCE_NS

    def encode_instruction(self, sentence: str) -> Any:
        """The network's input for a sentence as worded in training. Called in any thread."""
        return sentence

    def read_instruction(self, text: str) -> Instruction:
        """Raises PerceptionError unless `text` means a trained task."""
        match = self._matcher.match_instruction(text)
        return Instruction(match.task, self.encode_instruction(match.sentence))

    def set_instruction(self, text: str) -> None:
        """Safe to call from another thread. Repeating the same words changes nothing."""
        try:
            instruction = self.read_instruction(text)
        except PerceptionError as refusal:
            self.refuse_instruction(str(refusal))
            return
        if (words := split_words(text)) != self._words:
            self._words, self._requested = words, instruction

    def refuse_instruction(self, message: str) -> None:
        """Holds with `message` until the next instruction. Safe to call from another thread."""
        self._words, self._requested = None, Hold(HoldReason.NO_INSTRUCTION, message)

    @property
    def task(self) -> str:
        """The trained task that the instruction was read as. Empty if it was refused."""
        return "" if isinstance(requested := self._requested, Hold) else requested.task

    @property
    def refusal(self) -> Hold | None:
        return requested if isinstance(requested := self._requested, Hold) else None

    @property
    def is_deferring(self) -> bool:
        return self.is_carrying and self._requested is not self.instruction

    def get_status(self) -> tuple[str, dict[str, Any]]:
        if not (task := self.task):
            return super().get_status()
        deferral = "setting its load down, before the new instruction"
        return deferral if self.is_deferring else f"running: {task}", {"task": task}

    @cached_property
    def _matcher(self) -> InstructionMatcher:
        return InstructionMatcher(self.config.language.sentences)

    def _select_result(self, tokens: Tokens) -> ActionChunk | Hold:
        requested = self._requested
        if requested is not self._acknowledged:
            self._acknowledged = requested
            self.hold_latch.reset()
        is_new = requested is not self.instruction
        if isinstance(requested, Instruction) and is_new and not self.is_carrying:
            self.start_instruction(requested)
        result = self.predict_action_chunk(tokens)  # also after a refusal, to update its memory
        return requested if isinstance(requested, Hold) else result
