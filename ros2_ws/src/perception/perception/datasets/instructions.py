"""Which of a recording's instructions the arm executed."""

from collections.abc import Sequence

import numpy as np

from perception.errors import PerceptionError
from perception.ros_io.messages import format_names
from perception.types import EndEffectorState

_MIN_DISPLACEMENT = 0.01  # m of the hand or its fingers; a rotation by 0.05 rad counts as much
_ROTATION_WEIGHT = 0.2


class InstructionLog:
    """An instruction counts once the hand moves while it is current.

    So neither the previous episode's latched instruction counts, nor the next episode's.
    """

    def __init__(self) -> None:
        self.current = ""
        self.executed: list[str] = []
        # The state in the first observation under the current instruction.
        self._start: EndEffectorState | None = None

    def add_text(self, text: str) -> None:
        if text.strip() and _normalize_text(text) != _normalize_text(self.current):
            self.current, self._start = text, None

    def add_hand_state(self, hand: EndEffectorState) -> None:
        if not self.current or self.current in self.executed:
            return
        start = self._start = self._start or hand
        change = np.abs(hand.pose - start.pose)[:3]
        displacement = max(
            change[:, 3].max(), _ROTATION_WEIGHT * change.max(), abs(hand.width - start.width)
        )
        if displacement > _MIN_DISPLACEMENT:
            self.executed.append(self.current)


def _normalize_text(text: str) -> list[str]:
    return text.casefold().strip().rstrip(".!").split()


def select_instruction(location: str, instructions: Sequence[str]) -> str:
    """An episode's label. Raises PerceptionError if it demonstrates several instructions."""
    if len(instructions) > 1:
        raise PerceptionError(
            f"{location} has several instructions, so it is not one episode: "
            f"{format_names(map(repr, instructions))}. Record each as its own bag, "
            "or give all the bags one `--instruction`."
        )
    return instructions[0] if instructions else ""
