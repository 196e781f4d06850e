"""Size and rate limits on goal requests from topics, checked before any goal is loaded."""

from collections import deque

from perception.errors import InputError
from perception.ros_io.messages import Message

MAX_LIST_BYTES = 32 * 1024
MAX_GOAL_COUNT = 64
MAX_RATE = 10  # requests per second

_RATE_WINDOW = 0.9  # seconds; under 1, so that jitter at exactly `MAX_RATE` passes
_REPEAT_WINDOW = 3.0  # seconds


class GoalRequestValidator:
    """Times are seconds on a monotonic clock. Methods raise InputError to refuse a request."""

    def __init__(self) -> None:
        self._arrival_times: deque[float] = deque(maxlen=MAX_RATE + 1)
        self._previous_list: bytes | None = None

    def count_request(self, time: float) -> None:
        """Refused requests count too, so none of a flood is accepted once it is detected."""
        self._previous_list = None
        self._arrival_times.append(time)
        if len(self._arrival_times) > MAX_RATE and time - self._arrival_times[0] < _RATE_WINDOW:
            raise InputError(f"goals arrive more than {MAX_RATE} times a second; send each once")

    def parse_list(self, message: Message, time: float) -> list[str] | None:
        """Returns the list's sources, or None if it only repeats the previous message.

        A periodic publisher, such as `ros2 topic pub`, must not restart a list that has ended.
        """
        is_repeat = message.data == self._previous_list
        is_repeat = is_repeat and time - self._arrival_times[-1] < _REPEAT_WINDOW
        self.count_request(time)
        if len(message.data) > MAX_LIST_BYTES:
            raise InputError(
                f"the list has {len(message.data)} bytes; the limit is {MAX_LIST_BYTES}"
            )
        lines = message.decode().data.splitlines()
        sources = [line.strip() for line in lines if line.strip()]
        check_goal_count(len(sources))
        self._previous_list = message.data
        return None if is_repeat else sources


def check_goal_count(goal_count: int) -> None:
    if goal_count > MAX_GOAL_COUNT:
        raise InputError(f"the list has {goal_count} goals; the limit is {MAX_GOAL_COUNT}")
