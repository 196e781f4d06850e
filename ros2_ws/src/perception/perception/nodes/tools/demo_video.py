"""The demo's video. It is rendered after the run, so that it does not slow the stack."""

from contextlib import closing, suppress
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from tqdm import tqdm

from perception.control import conversions
from perception.errors import InputError
from perception.evaluation import overlay
from perception.evaluation.video_writer import VideoWriter
from perception.evaluation.view_messages import read_heatmaps
from perception.geometry import Array
from perception.nodes import topics, view_topics
from perception.nodes.tools.client import StackClient
from perception.nodes.transport import create_raw_subscription
from perception.ros_io.messages import IMAGE, STRING, Message
from perception.sim.scene_replay import SceneReplay, SceneState
from perception.types import ActionChunk
from perception.utils.timing import RateLimiter

_FRAME_RATE = 10


class _VideoFrame(NamedTuple):
    state: SceneState
    caption: str
    chunk: ActionChunk | None
    heatmap: Array | None  # of the first camera


class DemoVideo:
    def __init__(self, client: StackClient, task_name: str) -> None:
        self._rig, self._task_name = client.rig, task_name
        self.caption: str | None = None  # frames are recorded while this is set
        self._frames: list[_VideoFrame] = []
        self._rate_limiter = RateLimiter(1 / _FRAME_RATE)
        self._chunk: ActionChunk | None = None
        self._heatmap: Array | None = None
        for topic, type_name, callback in (
            (view_topics.SCENE_STATE, STRING, self._on_scene_state),
            (view_topics.HEATMAP, IMAGE, self._on_heatmap),
            (topics.ACTIONS, conversions.ACTIONS, self._on_actions),
        ):
            resolved_topic = self._rig.resolve_topic(topic)
            create_raw_subscription(client.node, resolved_topic, type_name, callback, 10)

    def write_file(self, path: Path) -> None:
        episodes = groupby(self._frames, key=lambda frame: (frame.state.seed, frame.state.wording))
        with (
            VideoWriter(path, _FRAME_RATE) as video,
            tqdm(
                desc="rendering the video", total=len(self._frames), leave=False, mininterval=1
            ) as progress,
        ):
            for (seed, wording), frames in episodes:
                with closing(SceneReplay(self._task_name, self._rig, seed, wording)) as replay:
                    for frame in frames:
                        image = self._render_frame(replay, frame)
                        video.write_frame(cv2.cvtColor(image, cv2.COLOR_RGB2BGR))
                        progress.update()

    def _render_frame(self, replay: SceneReplay, frame: _VideoFrame) -> Array:
        image, view = replay.render_state(frame.state)
        if frame.heatmap is not None:
            image = overlay.draw_heatmap(image, replay.warp_camera_image(frame.heatmap))
        robot = self._rig.robot_model
        q = np.array(frame.state.positions[: robot.joint_count])
        hand = robot.forward_kinematics(q) @ self._rig.tool.pose
        overlay.draw_plan(image, view, overlay.get_plan_positions(hand, frame.chunk))
        overlay.draw_caption(image, frame.caption)
        return image

    def _on_scene_state(self, message: Message) -> None:
        state = SceneState.from_json(message.decode().data)
        if self.caption is not None and self._rate_limiter.is_due(state.stamp_ns):
            self._frames.append(_VideoFrame(state, self.caption, self._chunk, self._heatmap))

    def _on_heatmap(self, message: Message) -> None:
        self._heatmap = read_heatmaps(message.decode(), len(self._rig.cameras))[0]

    def _on_actions(self, message: Message) -> None:
        with suppress(InputError):  # the supervisor reports an invalid chunk
            self._chunk = conversions.read_action_chunk(message.decode(), self._rig)
