"""Turns a policy server's slow and late replies into an action chunk for every frame."""

from collections import deque
from collections.abc import Callable

from perception.errors import PerceptionError
from perception.policies.hold import Hold, HoldReason
from perception.policies.language.normalization import validate_text
from perception.policies.remote.client import PendingReply, Reply
from perception.policies.remote.config import ServerError
from perception.policies.remote.playback import ChunkPlayback
from perception.types import SECOND, ActionChunk, Observation
from perception.utils.timing import LatencyStatistics

_RETRY_PERIOD_NS = SECOND
_LATENCY_WINDOW = 10  # replies, of which the slowest sets the playback rate


class RemotePolicy:
    """Never waits for the server, and keeps one request in flight at most.

    After a fault it holds until the server replies while the arm is not following it, so a server
    that comes back cannot move the arm. The setters are safe in any thread.
    """

    def __init__(
        self, send_request: Callable[[Observation, str], PendingReply], speed: float
    ) -> None:
        """`speed` is the rig's limit for the hand, in m/s."""
        self._send_request, self._speed = send_request, speed
        self.is_ready = False  # whether the server has replied yet
        self.fault: Hold | None = None
        self.hold: Hold | None = Hold(HoldReason.NO_INSTRUCTION)  # set if the last chunk was one
        self.plan: ActionChunk | None = None  # for display: the last chunk, even if withheld
        self.latency = LatencyStatistics()  # from an observation to the frame that uses its reply
        self._instruction: str | Hold = self.hold
        self._is_in_control = True
        # A setter increments the first, which invalidates what was requested before.
        self._generation = self._playback_generation = self._request_generation = 0
        self._playback: ChunkPlayback | None = None
        self._pending: PendingReply | None = None
        self._latencies: deque[float] = deque(maxlen=_LATENCY_WINDOW)
        self._last_ns = self._retry_ns = 0

    @property
    def task(self) -> str:
        return "" if isinstance(instruction := self._instruction, Hold) else instruction

    @property
    def refusal(self) -> Hold | None:
        return instruction if isinstance(instruction := self._instruction, Hold) else None

    @property
    def is_latched(self) -> bool:
        return self.fault is not None

    def set_instruction(self, text: str) -> None:
        """Any text is passed on, since only the server knows its tasks. An empty one holds."""
        try:
            validate_text(text)
        except PerceptionError as refusal:
            self.refuse_instruction(str(refusal))
            return
        if not text.strip():
            self.refuse_instruction("")
        elif text != self._instruction:
            self._instruction = text
            self.reset()

    def refuse_instruction(self, message: str) -> None:
        self._instruction = Hold(HoldReason.NO_INSTRUCTION, message)
        self.reset()

    def set_in_control(self, is_in_control: bool) -> None:
        """Whether the arm follows the chunks: it is enabled, and no operator has taken over."""
        if is_in_control != self._is_in_control:
            self.reset()  # first, so that no frame sees the new state with an old chunk
            self._is_in_control = is_in_control

    def reset(self) -> None:
        """Discards the current chunk, and the reply to any earlier request."""
        self._generation += 1

    def __call__(self, observation: Observation) -> ActionChunk:
        stamp_ns = observation.stamp_ns
        if stamp_ns < self._last_ns:
            self._retry_ns = 0
            self.reset()
        self._last_ns = stamp_ns
        is_in_control, generation = self._is_in_control, self._generation
        instruction = self._instruction
        if generation != self._playback_generation:
            self._playback, self._playback_generation = None, generation
        if self._pending and self._pending.has_arrived(stamp_ns):
            self._receive_reply(self._pending, observation, is_in_control)
        if isinstance(instruction, str) and self._is_request_due(stamp_ns):
            self._pending = self._send_request(observation, instruction)
            self._request_generation = generation
        self.plan = self._playback.get_remaining_chunk(stamp_ns) if self._playback else None
        if self.fault or isinstance(instruction, Hold):
            self.hold = self.fault or self.refusal
        elif self.plan is None:
            self.hold = Hold(HoldReason.WAITING_FOR_SERVER)
        elif not is_in_control:
            self.hold = Hold(HoldReason.NOT_IN_CONTROL)
        else:
            self.hold = None
            return self.plan
        return ActionChunk.make_hold(stamp_ns)

    def _is_request_due(self, stamp_ns: int) -> bool:
        if self._pending or stamp_ns < self._retry_ns:
            return False
        return self._playback is None or self._playback.is_request_due(stamp_ns)

    def _receive_reply(
        self, pending: PendingReply, observation: Observation, is_in_control: bool
    ) -> None:
        self._pending = None
        try:
            reply = pending.future.result()
        except ServerError as error:
            # While the arm is enabled, the first fault is the reason for the stop.
            if not (self.fault and is_in_control):
                self.fault = Hold(HoldReason.SERVER_FAULT, str(error))
            self._playback, self._retry_ns = None, observation.stamp_ns + _RETRY_PERIOD_NS
            return
        if self.fault or not self.is_ready:  # a connection's first reply may be minutes old
            self.is_ready, self.fault = True, self.fault if is_in_control else None
        elif self._request_generation == self._playback_generation:
            self._start_playback(reply, observation)

    def _start_playback(self, reply: Reply, observation: Observation) -> None:
        request_ns, now_ns = reply.observation.stamp_ns, observation.stamp_ns
        self._latencies.append((now_ns - request_ns) / SECOND)
        self.latency.add_sample(self._latencies[-1])
        progress = 0.0
        if previous := self._playback:
            progress = previous.get_progress(now_ns) - previous.get_progress(request_ns)
        self._playback = ChunkPlayback(
            reply, observation, progress, max(self._latencies), self._speed
        )
