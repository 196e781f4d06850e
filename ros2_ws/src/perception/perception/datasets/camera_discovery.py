"""Grouping a bag's image topics into cameras, by encoding, frame, TF and namespace.

A word in a topic's name only decides between streams that are otherwise equivalent.
"""

import re
from collections.abc import Iterable
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from perception.config.rig import TRANSPORTS, get_info_topic, strip_transport
from perception.errors import InputError, PerceptionError
from perception.ros_io.bags.reader import Bag
from perception.ros_io.images import get_encoding, is_depth
from perception.ros_io.messages import CAMERA_INFO, COMPRESSED_IMAGE, IMAGE, format_names
from perception.ros_io.transforms import TransformTree
from perception.utils.time_buffer import DataUnavailableError

_MAX_BASELINE = 0.15  # m between the sensors of one device
_AUXILIARY = re.compile(r"(?<![^/_])(infra(red)?\d*|ir\d*|confidence|disparity)(?![^/_])")
_VISUALIZATION = re.compile(r"(?<![^/])depth(?![^/])|colou?rized")
_STEREO = re.compile(r"(?<![^/_])(left|right)(?![^/_])")
# The outputs of image_proc and depth_image_proc, the least processed first.
_PROCESSING_ORDER = ("image_raw", "image", "image_color", "image_rect_color", "image_rect")


class _Stream(NamedTuple):
    topic: str
    frame: str
    is_depth: bool
    is_monochrome: bool

    @property
    def path(self) -> list[str]:
        return strip_transport(self.topic).split("/")[1:]


def find_recorded_topic(bag: Bag, topic: str) -> str | None:
    """The topic itself, or else its most exact transport in the bag."""
    base, recorded = strip_transport(topic), bag.list_topics(IMAGE, COMPRESSED_IMAGE)
    candidates = (topic, base, *(base + suffix for suffix in TRANSPORTS))
    return next((name for name in candidates if name in recorded), None)


def find_color_topics(bag: Bag) -> list[str]:
    return [stream.topic for stream in _select_colors(_read_streams(bag), _read_infos(bag))]


def find_cameras(bag: Bag, tree: TransformTree) -> dict[str, dict[str, str | None]]:
    """The `cameras` of a rig, each named by its frame."""
    streams, infos = _read_streams(bag), _read_infos(bag)
    colors = _select_colors(streams, infos)
    if not 1 <= len(colors) <= 3:
        raise make_ambiguity_error(bag, "colour images", (x.topic for x in colors or streams))
    for color in colors:
        if len(shared := [other.topic for other in colors if other.frame == color.frame]) > 1:
            raise make_ambiguity_error(bag, f"the colour image with frame_id {color.frame}", shared)

    depths = [stream for stream in streams if stream.is_depth]
    affinities = {
        (color, depth): _compute_affinity(color, depth, tree)
        for color in colors
        for depth in depths
    }
    cameras = {}
    for color in colors:
        candidates = [
            depth
            for depth in depths
            if affinities[color, depth] == max(affinities[other, depth] for other in colors)
            and not _AUXILIARY.search(_get_distinct_name(depth, color))
        ]
        best = max((affinities[color, depth] for depth in candidates), default=None)
        candidates = [depth for depth in candidates if affinities[color, depth] == best]
        candidates = [x for x in candidates if not x.is_monochrome] or candidates
        candidates = [x for x in candidates if not any(_is_derived(x, y) for y in candidates)]
        depth = candidates[0] if candidates else None
        if len(candidates) > 1 or (depth and sum(affinities[x, depth] == best for x in colors) > 1):
            raise make_ambiguity_error(
                bag, f"the depth of {color.topic}", (x.topic for x in depths)
            )
        color_infos = _find_infos(color, infos) or list(infos)
        if len(color_infos) != 1:
            raise make_ambiguity_error(bag, f"the CameraInfo of {color.topic}", color_infos)
        depth_infos = _find_infos(depth, infos) if depth and depth.frame != color.frame else []
        cameras[color.frame or color.topic] = {
            "color": color.topic,
            "depth": depth.topic if depth else None,
            "info": color_infos[0],
            "depth_info": depth_infos[0] if len(depth_infos) == 1 else None,
        }
    return cameras


def make_ambiguity_error(bag: Bag, subject: str, candidates: Iterable[str]) -> PerceptionError:
    return PerceptionError(
        f"{bag.path} has no single choice for {subject}. "
        f"The candidates: {format_names(candidates)}. "
        "Name the right topics in a rig file, and pass it with --rig."
    )


def _read_streams(bag: Bag) -> list[_Stream]:
    """Each image topic in its most exact transport."""
    bases = {strip_transport(topic) for topic in bag.list_topics(IMAGE, COMPRESSED_IMAGE)}
    topics = [find_recorded_topic(bag, base) or base for base in sorted(bases)]
    streams = []
    for topic, image in _read_first_messages(bag, topics).items():
        is_monochrome = get_encoding(image).startswith(("mono", "8UC1"))
        frame = image.header.frame_id.lstrip("/")
        streams.append(_Stream(topic, frame, is_depth(image), is_monochrome))
    return streams


def _read_infos(bag: Bag) -> dict[str, str]:
    """The frame of each CameraInfo topic."""
    frames = dict.fromkeys(bag.list_topics(CAMERA_INFO), "")
    infos = _read_first_messages(bag, list(frames))
    return frames | {topic: info.header.frame_id.lstrip("/") for topic, info in infos.items()}


def _read_first_messages(bag: Bag, topics: list[str]) -> dict[str, Any]:
    return {topic: first for topic in topics for first in bag.read_first_messages([topic], 1)}


def _find_infos(stream: _Stream, infos: dict[str, str]) -> list[str]:
    """The CameraInfo topic beside an image, or else the nearest that have its frame."""
    if get_info_topic(stream.topic) in infos:
        return [get_info_topic(stream.topic)]
    lengths = {
        topic: _count_common_namespaces(stream.path, topic.split("/")[1:])
        for topic, frame in infos.items()
        if frame == stream.frame
    }
    return [topic for topic, length in lengths.items() if length == max(lengths.values())]


def _select_colors(streams: list[_Stream], infos: dict[str, str]) -> list[_Stream]:
    def has_calibration(stream: _Stream) -> bool:
        has_depth = any(x.is_depth and x.frame == stream.frame for x in streams)
        return has_depth or bool(_find_infos(stream, infos))

    def is_secondary(stream: _Stream, other: _Stream) -> bool:
        """Whether `stream` is a by-product of the device that gives `other`."""
        if stream.frame == other.frame:
            has_info, other_has_info = (get_info_topic(x.topic) in infos for x in (stream, other))
            if stream.is_monochrome != other.is_monochrome:
                return stream.is_monochrome
            if has_info != other_has_info:
                return other_has_info
        elif not has_calibration(stream) and has_calibration(other):
            return True
        elif not _count_common_namespaces(stream.path, other.path):
            return False
        return _is_derived(stream, other) or _is_auxiliary(stream, other) > _is_auxiliary(
            other, stream
        )

    colors = [stream for stream in streams if not stream.is_depth]
    return [x for x in colors if not any(is_secondary(x, other) for other in colors)]


def _is_auxiliary(stream: _Stream, other: _Stream) -> bool:
    name = _get_distinct_name(stream, other)
    is_stereo = stream.is_monochrome and not other.is_monochrome and _STEREO.search(name)
    return bool(is_stereo or _AUXILIARY.search(name) or _VISUALIZATION.search(name))


def _is_derived(stream: _Stream, other: _Stream) -> bool:
    """Whether image_proc computes `stream` from `other`."""
    (*namespace, name), (*other_namespace, other_name) = stream.path, other.path
    order = _PROCESSING_ORDER
    is_sibling = namespace == other_namespace and stream.frame == other.frame
    return is_sibling and name in order and other_name in order[: order.index(name)]


def _get_distinct_name(stream: _Stream, other: _Stream) -> str:
    """A stream's name without the namespace that it shares with another."""
    return "/".join(stream.path[_count_common_namespaces(stream.path, other.path) :]).lower()


def _count_common_namespaces(path: list[str], other: list[str]) -> int:
    pairs = zip(path[:-1], other[:-1], strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _compute_affinity(color: _Stream, depth: _Stream, tree: TransformTree) -> tuple[float, ...]:
    """Sorts higher for streams that are more likely to come from one device."""
    try:
        distance = float(np.linalg.norm(tree.lookup_transform(color.frame, depth.frame, 0)[:3, 3]))
    except (DataUnavailableError, InputError):  # no static link
        distance = np.inf
    namespace_length = _count_common_namespaces(color.path, depth.path)
    return color.frame == depth.frame, distance < _MAX_BASELINE, namespace_length, -distance
