"""Open-loop evaluation of a policy server, on the recording's clock."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from perception.config.rig import SensorsConfig
from perception.datasets.episode_source import EndEffectorTrajectory
from perception.errors import PerceptionError
from perception.evaluation.action_error import compute_action_errors
from perception.geometry import Array
from perception.policies.config import ModelConfig
from perception.policies.hold import Hold, HoldReason
from perception.policies.remote.client import PendingReply, PolicyClient
from perception.policies.remote.config import ServerConfig, ServerError
from perception.policies.remote.playback import prepend_observed_state, resample_chunk
from perception.types import DEFAULT_STEP_SECONDS, SECOND, ActionChunk, Observation
from perception.utils.timing import LatencyStatistics


class RemotePolicyEvaluator:
    """Scores each frame by the newest reply that would have arrived, at a default model's steps."""

    output_filename = "actions.npz"
    times = DEFAULT_STEP_SECONDS * np.arange(1, ModelConfig.model_fields["horizon"].default + 1)

    def __init__(self, server: ServerConfig, sensors: SensorsConfig) -> None:
        self._client, self._is_warm = PolicyClient(server, sensors), False
        self._instruction, self._last_ns = "", 0
        self.reset()

    def reset(self) -> None:
        self.hold: Hold | None = None
        self._chunk: ActionChunk | None = None
        self._pending: PendingReply | None = None

    def close(self) -> None:
        self._client.close()

    def apply_instruction(self, instruction: str | None, recorded_instruction: str) -> str:
        if (text := instruction or recorded_instruction) != self._instruction:
            self._instruction = text
            self.reset()
        return text

    def predict_chunk(self, observation: Observation, latency: LatencyStatistics) -> ActionChunk:
        """Adds each request's latency to `latency`. Raises PerceptionError if the server fails."""
        stamp_ns = observation.stamp_ns
        if stamp_ns < self._last_ns:
            self.reset()
        self._last_ns = stamp_ns
        if not self._instruction:
            self.hold = Hold(HoldReason.NO_INSTRUCTION)
            return ActionChunk.make_hold(stamp_ns)
        if not self._is_warm:
            self._client.warm_up(observation, self._instruction)
            self._is_warm = True
        self._receive_reply(stamp_ns)
        if self._pending is None:
            self._pending = self._client.simulate_request(observation, self._instruction)
            latency.add_sample((self._pending.due_ns - stamp_ns) / SECOND)
            self._receive_reply(stamp_ns)
        chunk = self._chunk
        if chunk is None or stamp_ns - chunk.stamp_ns >= chunk.times[-1] * SECOND:
            self.hold = Hold(HoldReason.WAITING_FOR_SERVER)
            return ActionChunk.make_hold(stamp_ns)
        self.hold = None
        return resample_chunk(chunk, stamp_ns, self.times)

    def compute_metrics(
        self, blocks: Iterable[dict[str, Array]], motions: dict[int, EndEffectorTrajectory]
    ) -> dict[str, Any]:
        return {"error": compute_action_errors(blocks, motions)}

    def _receive_reply(self, stamp_ns: int) -> None:
        pending = self._pending
        if pending and (pending.has_arrived(stamp_ns) or pending.future.exception()):
            try:
                self._chunk, self._pending = prepend_observed_state(pending.future.result()), None
            except ServerError as error:
                raise PerceptionError(f"The replay cannot continue: {error}.") from error
