"""The messages that real drivers would publish, built from a simulated world."""

from collections.abc import Iterator
from typing import Any

import cv2
import numpy as np

from perception.config.rig import Rig, get_info_topic
from perception.geometry import Array
from perception.intrinsics import Intrinsics
from perception.ros_io import goal_topics, messages
from perception.ros_io.messages import Message, build_message, make_header, pack_message
from perception.ros_io.transforms import make_pose_message, make_tf_message
from perception.sim.rendering import INTRINSICS
from perception.sim.world import ARM_JOINT_NAMES, FINGER_JOINT_NAMES, World
from perception.types import Frame


def make_joint_state_message(world: World, rig: Rig) -> Message:
    position, velocity = world.data.qpos[:9].copy(), world.data.qvel[:9].copy()
    message_header = make_header(world.now_ns)
    state = build_message(
        messages.JOINT_STATE,
        message_header,
        ARM_JOINT_NAMES + FINGER_JOINT_NAMES,
        position,
        velocity,
        np.empty(0),
    )
    return pack_message(rig.resolve_topic(rig.joint_states[0]), state, world.now_ns)


def make_camera_tf_message(rig: Rig, now_ns: int) -> Message:
    links = [
        (camera.pose.parent or rig.base_frame, _get_optical_frame_id(name), camera.pose.pose)
        for name, camera in rig.cameras.items()
        if camera.pose
    ]
    return pack_message(rig.resolve_topic("tf_static"), make_tf_message(now_ns, links), now_ns)


def make_instruction_message(text: str, rig: Rig, now_ns: int) -> Message:
    return pack_message(
        rig.resolve_topic(messages.INSTRUCTION_TOPIC), build_message(messages.STRING, text), now_ns
    )


def capture_camera_messages(world: World, rig: Rig, jpeg: bool = False) -> Iterator[Message]:
    for name, camera in rig.cameras.items():
        color, depth = world.capture_rgbd(name)
        message_header = make_header(world.now_ns, _get_optical_frame_id(name))
        contents = {
            camera.info or get_info_topic(camera.color): make_camera_info_message(
                message_header, INTRINSICS
            )
        }
        if camera.depth:
            contents[camera.depth] = make_image_message(message_header, depth, "16UC1")
        if jpeg:
            contents[f"{camera.color}/compressed"] = make_jpeg_message(message_header, color)
        else:
            contents[camera.color] = make_image_message(message_header, color, "rgb8")
        for topic, content in contents.items():
            yield pack_message(rig.resolve_topic(topic), content, world.now_ns)


def make_goal_image_messages(frame: Frame, rig: Rig) -> Iterator[Message]:
    assert frame.depth is not None
    message_header = make_header(frame.stamp_ns, _get_optical_frame_id("goal"))
    parts = {
        "color": make_image_message(message_header, frame.color, "rgb8"),
        "depth": make_image_message(message_header, frame.depth, "16UC1"),
        "camera_info": make_camera_info_message(message_header, frame.intrinsics),
        "pose": make_pose_message(make_header(frame.stamp_ns, rig.base_frame), frame.pose),
    }
    for name, content in parts.items():
        yield pack_message(
            rig.resolve_topic(goal_topics.GOAL_TOPIC_PREFIX + name), content, frame.stamp_ns
        )


def make_image_message(message_header: Any, pixels: Array, encoding: str) -> Any:
    rows = np.ascontiguousarray(pixels).reshape(len(pixels), -1).view(np.uint8)
    height, width = pixels.shape[:2]
    return build_message(
        messages.IMAGE, message_header, height, width, encoding, 0, rows.shape[1], rows.ravel()
    )


def make_camera_info_message(message_header: Any, intrinsics: Intrinsics) -> Any:
    return build_message(
        messages.CAMERA_INFO,
        header=message_header,
        height=intrinsics.height,
        width=intrinsics.width,
        distortion_model="equidistant" if intrinsics.fisheye else "plumb_bob",
        d=np.array(intrinsics.distortion or [0.0] * 5),
        k=intrinsics.matrix.ravel(),
        r=np.eye(3).ravel(),
        p=(intrinsics.matrix @ np.eye(3, 4)).ravel(),
        binning_x=0,
        binning_y=0,
        roi=build_message("sensor_msgs/msg/RegionOfInterest", 0, 0, 0, 0, False),
    )


def make_jpeg_message(message_header: Any, color: Array) -> Any:
    bgr = cv2.cvtColor(color, cv2.COLOR_RGB2BGR)
    data = cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, 90])[1]
    return build_message(
        messages.COMPRESSED_IMAGE, message_header, "rgb8; jpeg compressed bgr8", data.ravel()
    )


def _get_optical_frame_id(camera: str) -> str:
    return f"{camera}_optical_frame"
