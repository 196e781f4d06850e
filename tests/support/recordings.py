"""The parts of a one-second recording in which the arm moves and the gripper closes."""

import numpy as np

from perception.datasets.recording import Recording
from perception.robots.franka import FR3
from perception.types import SECOND
from support import sensor_data
from support.sensor_data import MS, T0

FRAME_TIMES = np.arange(1, 6) * 0.2


def compute_angles(seconds):
    return FR3.home + seconds * np.array([0.2, 0.3, 0, 0.2, 0, 0.1, 0])


def compute_width(seconds):
    return np.interp(seconds, [0.3, 0.9], [0.08, 0.02])


def make_arm(seconds, prefix="fr3_"):
    return {f"{prefix}joint{index + 1}": q for index, q in enumerate(compute_angles(seconds))}


def make_fingers(seconds, prefix="fr3_"):
    return {f"{prefix}finger_joint{number}": compute_width(seconds) / 2 for number in (1, 2)}


def make_robot(seconds, prefix="fr3_"):
    return make_arm(seconds, prefix) | make_fingers(seconds, prefix)


def record_joints(make_state=make_robot, topic="/joint_states", period_ms=10, clock_offset=0):
    messages = []
    for elapsed in range(0, 1200 * MS, period_ms * MS):
        state = make_state(elapsed / SECOND)
        stamp = T0 + elapsed + round(clock_offset * SECOND)
        message = sensor_data.make_joint_state(stamp, list(state.values()), list(state), topic)
        messages.append(message._replace(received_ns=T0 + elapsed))
    return messages


def record_images(topic, pixels, encoding, frame="optical", clock_offset=0):
    stamps = [T0 + round(seconds * SECOND) for seconds in FRAME_TIMES]
    offset = round(clock_offset * SECOND)
    images = [
        sensor_data.make_image(topic, stamp + offset, pixels, encoding, frame) for stamp in stamps
    ]
    return [image._replace(received_ns=x) for image, x in zip(images, stamps, strict=True)]


def record_camera(namespace="/cam", frame="optical", depth=sensor_data.PLANE_DEPTH, clock_offset=0):
    return [
        sensor_data.make_camera_info(topic=f"{namespace}/color/camera_info", frame=frame),
        *record_images(
            f"{namespace}/color/image_raw", sensor_data.COLOR, "rgb8", frame, clock_offset
        ),
        *record_images(f"{namespace}/depth/image_raw", depth, "16UC1", frame, clock_offset),
    ]


def record_scene(base_frame="fr3_link0", **camera):
    return [
        sensor_data.make_static_tf((base_frame, "optical", sensor_data.POSE)),
        *record_camera(**camera),
    ]


def sort_messages(messages):
    return sorted(messages, key=lambda message: (message.received_ns, "Image" in message.type))


def open_recording(directory, messages, sensors=None):
    return Recording(
        sensor_data.write_mcap(directory / "bag.mcap", sort_messages(messages)), sensors
    )


def assert_expected_observations(recording, widths=None):
    observations = list(recording)
    expected = [FR3.forward_kinematics(compute_angles(seconds)) for seconds in FRAME_TIMES]
    np.testing.assert_allclose([x.hand.pose for x in observations], expected, atol=1e-6)
    widths = compute_width(FRAME_TIMES) if widths is None else widths
    np.testing.assert_allclose([x.hand.width for x in observations], widths, atol=1e-6)
    (motion,) = recording.compute_trajectories().values()
    np.testing.assert_allclose(motion.interpolate_width(FRAME_TIMES), widths, atol=0.002)
    for frame in (observation.frames[0] for observation in observations):
        np.testing.assert_array_equal(frame.color, sensor_data.COLOR)
        np.testing.assert_allclose(frame.pose, sensor_data.POSE, atol=1e-9)
        assert np.median(frame.depth) * frame.depth_scale == np.float32(0.5)
    assert not recording.error_counts
