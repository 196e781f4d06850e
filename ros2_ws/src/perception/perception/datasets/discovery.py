"""Infers a bag's sensor configuration from its topics."""

from perception.config.parsing import validate_config
from perception.config.rig import SensorsConfig, strip_transport
from perception.datasets.camera_discovery import (
    find_cameras,
    find_recorded_topic,
    make_ambiguity_error,
)
from perception.datasets.joint_discovery import HEAD_LENGTH, JointTopicIndex
from perception.errors import PerceptionError
from perception.robots.names import rank_prefix
from perception.ros_io.bags.reader import Bag
from perception.ros_io.errors import ConfigurationError
from perception.ros_io.messages import CAMERA_INFO, COMPRESSED_IMAGE, IMAGE, JOINT_STATE, TF
from perception.ros_io.transforms import TransformTree
from perception.sensors.joints import find_layout, select_prefixes

_TF_HEAD_LENGTH = 500  # messages of a TF topic in which all its frames appear


def match_recorded_topics(sensors: SensorsConfig, bag: Bag) -> SensorsConfig:
    """The rig, with each image topic in whichever transport the bag has it."""

    def require_recorded_topic(topic: str) -> str:
        if name := find_recorded_topic(bag, sensors.resolve_topic(topic)):
            return name
        raw = strip_transport(sensors.resolve_topic(topic))
        raise PerceptionError(
            f"{bag.path} lacks images on the rig's topic {raw}. {bag.describe_contents()}"
        )

    cameras = {
        name: camera.model_copy(
            update={
                "color": require_recorded_topic(camera.color),
                "depth": camera.depth and require_recorded_topic(camera.depth),
            }
        )
        for name, camera in sensors.cameras.items()
    }
    joint_topics = _match_joint_topics(sensors, bag)
    return sensors.model_copy(update={"cameras": cameras, "joint_states": joint_topics})


def discover_sensors(bag: Bag) -> SensorsConfig:
    """The only consistent sensor configuration for a bag, with camera poses from TF."""
    missing = [
        description
        for description, found in [
            ("camera images", bag.list_topics(IMAGE, COMPRESSED_IMAGE)),
            ("CameraInfo", bag.list_topics(CAMERA_INFO)),
            ("joint states", bag.list_topics(JOINT_STATE)),
        ]
        if not found
    ]
    if missing:
        raise PerceptionError(f"{bag.path} lacks {', '.join(missing)}. {bag.describe_contents()}")

    tree = _read_tree(bag)
    cameras, joint_topic_index = find_cameras(bag, tree), JointTopicIndex(bag)
    # Of several arms, only those that TF links to a camera can be the recording's.
    linked = sorted({x for frame in cameras for x in tree.list_connected_frames(frame)})
    bases = [frame.removesuffix("link0") for frame in linked if frame.endswith("link0")]
    arms = {arm for base in bases for arm in select_prefixes(joint_topic_index.arms, base)}
    arms = (arms & set(bases)) or arms or set(joint_topic_index.arms)
    if len(arms) > 1:
        candidates = (
            f"{x}link0 on {topic}" for x in sorted(arms) for topic in joint_topic_index.arms[x]
        )
        raise make_ambiguity_error(bag, "the arm's `base_frame`", candidates)
    (arm,) = arms
    matches = [base for base in select_prefixes(bases, arm) if rank_prefix(base, arm) != 2]
    base_prefix = matches[0] if len(matches) == 1 else arm
    arm_topic = joint_topic_index.select_arm_topic(arm)
    gripper_topic = joint_topic_index.select_gripper_topic(arm, arm_topic)
    if gripper_topic is None:
        joint_topic_index.reject_unknown_gripper()
    namespaces = {topic.rpartition("/")[0] for topic in bag.list_topics(TF)} - {""}
    fields = {
        "base_frame": f"{base_prefix}link0",
        "joint_states": _list_unique(arm_topic, gripper_topic),
        "cameras": cameras,
        "namespace": namespaces.pop() if len(namespaces) == 1 else None,
    }
    return validate_config(fields, SensorsConfig, f"The rig found in {bag.path}")


def _match_joint_topics(sensors: SensorsConfig, bag: Bag) -> tuple[str, ...]:
    """The rig's topics. Others are added only for joints that these lack or hold at a default."""
    available = bag.list_topics(JOINT_STATE)
    listed = [sensors.resolve_topic(topic) for topic in sensors.joint_states]
    recorded = [topic for topic in listed if topic in available]
    is_complete = recorded == listed
    if is_complete and (set(available) <= set(listed) or not _has_zero_width(bag, listed)):
        return sensors.joint_states
    joint_topic_index = JointTopicIndex(bag, sensors.width_source)
    arm = joint_topic_index.select_arm(sensors.base_frame)
    arm_topics = [topic for topic in recorded if topic in joint_topic_index.arms[arm]]
    arm_topic = arm_topics[0] if arm_topics else joint_topic_index.select_arm_topic(arm)
    return _list_unique(arm_topic, joint_topic_index.select_gripper_topic(arm, arm_topic))


def _has_zero_width(bag: Bag, topics: list[str]) -> bool:
    """Whether the topics start with fingers that are only ever at exactly 0."""
    positions = {
        state.position[index]
        for state in bag.read_first_messages(topics, HEAD_LENGTH)
        for gripper in find_layout(tuple(state.name)).grippers.values()
        for index, _ in gripper
        if index < len(state.position)
    }
    return positions == {0}


def _list_unique(*topics: str | None) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, topics)))


def _read_tree(bag: Bag) -> TransformTree:
    tree = TransformTree()
    for topic in bag.list_topics(TF):
        for message in bag.read_first_messages([topic], _TF_HEAD_LENGTH):
            try:
                tree.add_message(message, static=topic.endswith("/tf_static"))
            except ConfigurationError as error:
                raise PerceptionError(f"{bag.path}: {error}") from error
    return tree
