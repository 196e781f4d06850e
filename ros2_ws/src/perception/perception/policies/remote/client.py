"""Requests action chunks from a policy server, in real time or in simulated time."""

import time
from concurrent.futures import Future
from typing import NamedTuple

from perception.config.rig import SensorsConfig
from perception.errors import PerceptionError
from perception.policies.remote.config import (
    REPLY_TIMEOUT,
    WARM_UP_TIMEOUT,
    ServerConfig,
    ServerError,
)
from perception.policies.remote.connection import ServerConnection
from perception.policies.remote.presets import Preset, create_preset
from perception.types import SECOND, ActionChunk, Observation


class Reply(NamedTuple):
    observation: Observation  # of the request
    chunk: ActionChunk
    open_loop_duration: float  # seconds of the chunk to follow before the next request


class PendingReply(NamedTuple):
    future: Future[Reply]
    due_ns: int = 0  # in simulated time, the stamp at which it arrives

    def has_arrived(self, stamp_ns: int) -> bool:
        return stamp_ns >= self.due_ns and self.future.done()


class PolicyClient:
    """Connects on demand, and again after a fault. It handles one request at a time."""

    def __init__(self, config: ServerConfig, sensors: SensorsConfig, is_warm: bool = False) -> None:
        """Unless the server `is_warm`, each connection's first reply may take `WARM_UP_TIMEOUT`."""
        self._config, self._sensors, self._is_warm = config, sensors, is_warm
        self._connection: ServerConnection | None = None
        self._preset: Preset | None = None  # of the connection
        self._is_aborted = False

    def request_chunk(self, observation: Observation, instruction: str) -> Reply:
        """Blocks until the reply. Raises ServerError."""
        is_warming_up = self._connection is None and not self._is_warm
        is_timed = self._config.latency is None and not is_warming_up
        try:
            connection, preset = self._connect()
            request = preset.build_request(observation, instruction)
            reply = connection.infer(request, REPLY_TIMEOUT if is_timed else WARM_UP_TIMEOUT)
            chunk = preset.read_reply(reply, observation)
        except ServerError:
            self.close()  # a late reply must never be taken for the next request's
            raise
        return Reply(observation, chunk, preset.open_loop_duration)

    def warm_up(self, observation: Observation, instruction: str) -> Reply:
        """A command's first request. Raises PerceptionError, with a whole sentence."""
        try:
            return self.request_chunk(observation, instruction)
        except ServerError as error:
            raise PerceptionError(f"The first request failed: {error}.") from error

    def simulate_request(self, observation: Observation, instruction: str) -> PendingReply:
        """Blocks while simulated time stands still, and makes the result due after its latency."""
        future, start_time = Future[Reply](), time.monotonic()
        try:
            future.set_result(self.request_chunk(observation, instruction))
        except ServerError as error:
            future.set_exception(error)
        latency = self._config.latency
        latency = time.monotonic() - start_time if latency is None else latency
        return PendingReply(future, observation.stamp_ns + round(latency * SECOND))

    def abort(self) -> None:
        """Makes the current request and all later ones raise. Safe in any thread."""
        self._is_aborted = True
        if connection := self._connection:
            connection.abort()

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = self._preset = None

    def _connect(self) -> tuple[ServerConnection, Preset]:
        self._connection = self._connection or ServerConnection(self._config.url)
        if self._is_aborted:
            raise ServerError("the request to the policy server was cancelled")
        self._preset = self._preset or create_preset(
            self._config.preset, self._sensors, self._connection.read_metadata()
        )
        return self._connection, self._preset
