"""Passes the goal topics and the `add_goal` service to a policy."""

import textwrap
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Generic

from perception.datasets.goal_images import load_goal_image
from perception.errors import PerceptionError
from perception.nodes import topics
from perception.nodes.base import BaseNode
from perception.nodes.transport import QosMatchingSubscriber
from perception.policies.goal_requests import GoalRequestValidator, check_goal_count
from perception.policies.policy import GoalPolicy, GoalT
from perception.ros_io import goal_topics
from perception.ros_io.messages import STRING, Message
from perception.types import SECOND
from perception.vision.tokens import Tokens

_MAX_REASON_LENGTH = 500  # characters; a reason may quote its input


class GoalSubscriber(Generic[GoalT]):
    def __init__(
        self,
        node: BaseNode,
        policy: GoalPolicy[GoalT],
        initial_sources: Sequence[str],
        get_latest_tokens: Callable[[], Tokens | None],
    ) -> None:
        self._node, self._policy, self._get_latest_tokens = node, policy, get_latest_tokens
        rig = node.rig
        policy.set_goals([self._load_goal(source) for source in initial_sources])
        # Reading a bag takes seconds, during which the executor must keep receiving sensor
        # messages.
        self._goal_loader_pool = ThreadPoolExecutor(1)
        self._lock = threading.Lock()
        self._pending_request: object = None  # the only request whose goals will be applied
        self._request_validator = GoalRequestValidator()
        self._goal_topics = goal_topics.GoalImageAssembler(rig.base_frame)
        topic_types = {
            rig.resolve_topic(goal_topics.GOAL_TOPIC_PREFIX + suffix): type_name
            for suffix, type_name in goal_topics.GOAL_TOPIC_TYPES.items()
        }
        QosMatchingSubscriber(node, topic_types, self._on_goal_image)
        QosMatchingSubscriber(node, {rig.resolve_topic(topics.GOALS): STRING}, self._on_goals)
        node.create_trigger_service(topics.ADD_GOAL, self._add_goal)

    def _load_goal(self, source: str) -> GoalT:
        frames = load_goal_image(source, self._node.rig)
        try:
            return self._policy.encode_goal(list(frames.values()))
        except PerceptionError as error:
            raise PerceptionError(f"{source} is not a valid goal: {error}") from error

    def _replace_goals(self, loaders: Sequence[Callable[[], GoalT]]) -> None:
        """Clears the current goals immediately, whether or not the new ones load."""

        def load_goals() -> None:
            try:
                # A superseded request stops loading, so that requests cannot queue up.
                goals, failure = (
                    [loader() for loader in loaders if self._pending_request is load_goals],
                    None,
                )
            except Exception as error:  # the thread pool would otherwise swallow it
                goals, failure = [], error
            with self._lock:
                # otherwise a later request has superseded it
                if self._pending_request is load_goals:
                    self._pending_request = None
                    self._apply_goals(goals, failure)

        with self._lock:
            self._pending_request = load_goals
            self._policy.reject_goals("reading the goal")
        self._goal_loader_pool.submit(load_goals)

    def _apply_goals(self, goals: list[GoalT], failure: Exception | None) -> None:
        try:
            self._policy.set_goals(goals)
        except PerceptionError as error:
            failure = error
        if failure:
            reason = textwrap.shorten(str(failure)[: 2 * _MAX_REASON_LENGTH], _MAX_REASON_LENGTH)
            self._policy.reject_goals(f"the goal cannot be used: {reason}")

    def _reject_request(self, error: Exception) -> None:
        with self._lock:
            self._pending_request = None
            self._apply_goals([], error)

    def _on_goals(self, message: Message) -> None:
        try:
            if (
                sources := self._request_validator.parse_list(message, time.monotonic())
            ) is not None:
                self._replace_goals([partial(self._load_goal, source) for source in sources])
        except PerceptionError as error:
            self._reject_request(error)

    def _on_goal_image(self, message: Message) -> None:
        try:
            if frame := self._goal_topics.add_message(message):
                self._request_validator.count_request(time.monotonic())
                self._replace_goals([partial(self._policy.encode_goal, [frame])])
        except PerceptionError as error:
            self._reject_request(error)

    def _add_goal(self) -> str:
        if self._pending_request:
            raise PerceptionError("other goals are still being read")
        tokens = self._get_latest_tokens()
        if tokens is None or self._node.get_time_ns() - tokens.stamp_ns > SECOND:
            raise PerceptionError("no frame was received in the last second")
        check_goal_count(len(self._policy.goals) + 1)
        self._policy.set_goals([*self._policy.goals, self._policy.encode_goal(tokens)])
        return f"goal {len(self._policy.goals)}"
