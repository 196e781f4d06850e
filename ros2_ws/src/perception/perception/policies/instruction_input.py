"""Checks messages on the instruction topic before any policy spends time on them."""

from collections import deque

from perception.errors import InputError
from perception.policies.language.normalization import MAX_CHARACTERS
from perception.ros_io.messages import Message

MAX_CHANGES_PER_SECOND = 10

_MAX_MESSAGE_BYTES = 4 * MAX_CHARACTERS + 16  # UTF-8's longest characters, and CDR's framing


class InstructionInput:
    """Every check takes constant time, since the caller's thread also receives the sensors."""

    def __init__(self) -> None:
        self._previous_text: str | None = None
        self._change_times: deque[float] = deque(maxlen=MAX_CHANGES_PER_SECOND)

    def read_message(self, message: Message, now: float) -> str | None:
        """Returns the text, or None if it repeats the previous one. `now` is in seconds.

        Raises InputError for a message that is too large, is not UTF-8 or exceeds the rate limit.
        """
        previous_text, self._previous_text = self._previous_text, None
        if len(message.data) > _MAX_MESSAGE_BYTES:
            raise InputError(
                f"the instruction has {len(message.data)} bytes, "
                f"and the limit is {MAX_CHARACTERS} characters"
            )
        try:
            text: str = message.decode().data
        except (InputError, UnicodeDecodeError) as error:
            raise InputError("the instruction is not valid UTF-8") from error
        if text != previous_text:
            times = self._change_times
            is_too_fast = len(times) == MAX_CHANGES_PER_SECOND and now - times[0] < 1
            times.append(now)  # refused ones count too, so that none of a flood gets through
            if is_too_fast:
                raise InputError(
                    f"the instruction changes more than {MAX_CHANGES_PER_SECOND} times a second"
                )
        self._previous_text = text
        return None if text == previous_text else text
