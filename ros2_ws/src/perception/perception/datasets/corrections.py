"""The spans of a policy's rollout in which an operator corrected it, as stored in a bag."""

from itertools import pairwise

from perception.datasets.episode_source import EndEffectorTrajectory
from perception.errors import InputError, PerceptionError
from perception.ros_io.bags.reader import Bag
from perception.ros_io.messages import BOOL, Message, build_message, pack_message
from perception.types import SECOND

# Messages rather than metadata, which the bag of a killed recorder lacks.
_CORRECTING_TOPIC = "/commanded/is_correcting"


def make_correction_message(is_correcting: bool, stamp_ns: int) -> Message:
    """A rollout has one at its start, and one at each takeover and hand-back."""
    return pack_message(_CORRECTING_TOPIC, build_message(BOOL, is_correcting), stamp_ns)


def read_correction_spans(
    bag: Bag, measured: EndEffectorTrajectory
) -> tuple[tuple[float, float], ...] | None:
    """See `EpisodeLabels.correction_spans`."""
    if _CORRECTING_TOPIC not in bag.list_topics(BOOL):
        return None
    duration = float(measured.times[-1])
    changes: list[tuple[float, bool]] = []
    for message in bag.read_messages([_CORRECTING_TOPIC]):
        try:
            is_correcting = bool(message.decode().data)
        except InputError as error:
            raise PerceptionError(f"{bag.path}: {error}") from error
        time = (message.received_ns - measured.start_ns) / SECOND
        changes.append((min(max(time, 0.0), duration), is_correcting))
    return tuple(
        (start, end)
        for (start, is_correcting), (end, _) in pairwise([*changes, (duration, False)])
        if is_correcting and start < end
    )
