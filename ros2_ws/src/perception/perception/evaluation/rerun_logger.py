"""A 3D recording for the Rerun viewer: of a replay, or of the live view's messages."""

import os
import shutil
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import rerun as rr

from perception.evaluation.view_messages import read_view_points
from perception.ros_io.images import decode_color
from perception.types import SECOND, ActionChunk, Observation
from perception.vision.tokens import Tokens


class RerunLogger:
    def __init__(self, target: Path | str, cameras: Iterable[str] = ()) -> None:
        """`target` is a file, or a viewer's URL."""
        self._cameras, self._is_file = list(cameras), isinstance(target, Path)
        self._stream = rr.RecordingStream("perception")
        self._start_ns: int | None = None
        if isinstance(target, Path):
            # Rerun deadlocks after a failed write, as on a full disk. A pipe's cannot fail.
            read_descriptor, self._write_descriptor = os.pipe()
            self._executor = ThreadPoolExecutor(1)
            self._stream.save(f"/proc/self/fd/{self._write_descriptor}")
            self._copy_future = self._executor.submit(_copy_pipe, read_descriptor, target)
        else:
            self._stream.connect_grpc(target)
        self._stream.log("/", rr.ViewCoordinates.RIGHT_HAND_Z_UP, static=True)

    def log_frame(
        self, time: float, observation: Observation, tokens: Tokens | None, chunk: ActionChunk
    ) -> None:
        stream = self._stream
        stream.set_time("bag", duration=time)
        for name, frame in zip(self._cameras, observation.frames, strict=True):
            path = rr.new_entity_path(["cameras", name])
            intrinsics = frame.intrinsics
            pose = frame.pose
            stream.log(path, rr.Transform3D(translation=pose[:3, 3], mat3x3=pose[:3, :3]))
            size = (intrinsics.width, intrinsics.height)
            stream.log(path, rr.Pinhole(image_from_camera=intrinsics.matrix, resolution=size))
            stream.log(path, rr.Image(frame.color).compress(jpeg_quality=75))
        if tokens:
            points = tokens.points[tokens.valid > 0].cpu().numpy()
            stream.log("tokens", rr.Points3D(points, radii=0.002))
        path_points = [observation.hand.pose[:3, 3], *chunk.poses[:, :3, 3]]
        stream.log("plan", rr.LineStrips3D([path_points], colors=(255, 160, 0), radii=0.003))

    def set_stamp(self, stamp_ns: int) -> None:
        """The time of the messages that follow. A simulated clock is 0 until it starts."""
        self._start_ns = self._start_ns or stamp_ns
        self._stream.set_time("run", duration=(stamp_ns - self._start_ns) / SECOND)

    def log_image(self, message: Any) -> None:
        self._stream.log("image", rr.Image(decode_color(message)).compress(jpeg_quality=75))

    def log_points(self, message: Any) -> None:
        positions, colors = read_view_points(message)
        self._stream.log("scene/points", rr.Points3D(positions, colors=colors, radii=0.003))

    def log_markers(self, message: Any) -> None:
        for marker in message.markers:
            path = rr.new_entity_path(["scene", marker.ns, str(marker.id)])
            self._stream.log(path, _convert_marker(marker))

    def close(self) -> None:
        self._stream.disconnect()
        if self._is_file:
            os.close(self._write_descriptor)
            with self._executor:
                self._copy_future.result()


def _convert_marker(marker: Any) -> Any:
    """For the markers that the stack publishes, which have no rotation."""
    if marker.action == marker.DELETE:
        return rr.Clear(recursive=False)
    color = [[round(255 * getattr(marker.color, channel)) for channel in "rgba"]]
    position, size, *points = (
        (v.x, v.y, v.z) for v in (marker.pose.position, marker.scale, *marker.points)
    )
    if marker.type == marker.CUBE:
        return rr.Boxes3D(centers=[position], sizes=[size], colors=color)
    if marker.type == marker.TEXT_VIEW_FACING:
        return rr.Points3D([position], colors=color, labels=[marker.text], radii=0)
    if marker.type in (marker.SPHERE, marker.SPHERE_LIST):
        return rr.Points3D(points or [position], colors=color, radii=size[0] / 2)
    strips = np.reshape(points, (-1, 2, 3) if marker.type == marker.LINE_LIST else (1, -1, 3))
    return rr.LineStrips3D(list(strips), colors=color, radii=size[0] / 2)


def _copy_pipe(descriptor: int, path: Path) -> None:
    """Read to the end of the pipe even after a failed write, so that its writer never blocks."""
    with os.fdopen(descriptor, "rb") as pipe:
        try:
            with path.open("wb") as file:
                shutil.copyfileobj(pipe, file)
        finally:
            while pipe.read1():
                pass
