import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from perception.config.rig import SensorsConfig
from perception.errors import InputError
from perception.geometry import make_pose
from perception.robots.franka import FR3
from perception.sensors.synchronizer import ObservationSynchronizer
from perception.types import SECOND
from support import sensor_data
from support.sensor_data import (
    ARM_JOINT_NAMES,
    MS,
    PLANE_DEPTH,
    POSE,
    T0,
    make_sensors_config,
    synchronize_messages,
)

PERIOD = 33 * MS


@pytest.mark.parametrize(
    ("offset", "direction"), [(-3600, "behind"), (3600, "ahead of"), (0.5, "ahead of")]
)
def test_synchronizer_reports_camera_clock_offset(offset, direction):
    offset_image = sensor_data.make_color_image(T0 + int(offset * SECOND))._replace(received_ns=T0)
    with pytest.raises(
        InputError, match=f"Clock fault: camera front .* {abs(offset):.1f} s {direction}"
    ):
        synchronize_messages(
            [
                *sensor_data.make_calibration_messages(),
                sensor_data.make_joint_state(T0),
                offset_image,
            ]
        )


def test_synchronizer_tolerates_outlier_stamp_and_late_joint_state():
    synchronizer = ObservationSynchronizer(make_sensors_config())
    synchronize_messages(
        [*sensor_data.make_calibration_messages(), *sensor_data.make_frame_messages(T0)],
        synchronizer,
    )
    with pytest.raises(InputError, match="Clock fault"):
        synchronizer.add_message(
            sensor_data.make_color_image(T0 + 3600 * SECOND)._replace(received_ns=T0)
        )
    late = sensor_data.make_joint_state(T0 + PERIOD)._replace(received_ns=T0 + 400 * MS)
    assert synchronize_messages(
        [late, *sensor_data.make_frame_messages(T0 + 400 * MS)[::-1]], synchronizer
    )
    assert synchronizer.clock_reset_count == 0


def test_synchronizer_accepts_old_stamps_from_bag_playback():
    late = [
        m._replace(received_ns=T0 + 86400 * SECOND)
        for m in (*sensor_data.make_calibration_messages(), *sensor_data.make_frame_messages(T0))
    ]
    assert len(synchronize_messages(late)) == 1


@given(
    st.lists(
        st.tuples(st.sampled_from(["both", "color", "depth"]), st.integers(-6, 6)), max_size=20
    ),
    st.integers(0, 3),
)
def test_synchronizer_pairs_color_with_matching_depth(frames, depth_delay):
    arrivals = []
    for index, (present, skew) in enumerate(frames):
        stamp = T0 + index * PERIOD
        arrivals.append((index, sensor_data.make_joint_state(stamp)))
        if present != "depth":
            arrivals.append((index, sensor_data.make_color_image(stamp)))
        if present != "color":
            arrivals.append(
                (
                    index + depth_delay,
                    sensor_data.make_depth_image(stamp + skew * MS, PLANE_DEPTH + index),
                )
            )
    synchronizer = ObservationSynchronizer(make_sensors_config())
    in_order = [message for _, message in sorted(arrivals, key=lambda arrival: arrival[0])]
    observations = synchronize_messages(
        [*sensor_data.make_calibration_messages(), *in_order], synchronizer
    )
    complete_indices = [index for index, (present, _) in enumerate(frames) if present == "both"]
    assert [(o.stamp_ns - T0) // PERIOD for o in observations] == complete_indices
    assert [o.frames[0].depth[0, 0] - 500 for o in observations] == complete_indices


def test_drops_and_skew_are_counted():
    messages = [
        m
        for index in range(10)
        if index != 7
        for m in sensor_data.make_frame_messages(T0 + index * PERIOD)
    ]
    del messages[3 * 5 + 2]
    messages[2] = sensor_data.make_depth_image(T0 + 3 * MS)
    synchronizer = ObservationSynchronizer(make_sensors_config())
    synchronize_messages([*sensor_data.make_calibration_messages(), *messages], synchronizer)
    assert synchronizer.get_statistics() == {
        "front": {"frames": 8, "missed": 2, "dropped": 1, "max_skew_ms": 3}
    }


def test_synchronizer_drops_repeated_stamps():
    assert (
        len(
            synchronize_messages(
                [*sensor_data.make_calibration_messages(), *sensor_data.make_frame_messages(T0) * 5]
            )
        )
        == 1
    )


def test_static_transforms_accumulate_and_missing_link_is_reported():
    synchronizer, translation = ObservationSynchronizer(make_sensors_config()), make_pose((0, 0, 1))
    transforms = (
        sensor_data.make_static_tf(("world", "fr3_link0", translation)),
        sensor_data.make_static_tf(("/stand", "optical", POSE)),
    )
    assert not synchronize_messages(
        [*transforms, sensor_data.make_camera_info(), *sensor_data.make_frame_messages(T0)],
        synchronizer,
    )
    assert (
        "no link from fr3_link0 to optical (its frames: fr3_link0, optical, stand, world)"
        in synchronizer.describe_stall()
    )
    (observation,) = synchronize_messages(
        [sensor_data.make_static_tf(("world", "stand", translation))], synchronizer
    )
    np.testing.assert_allclose(observation.frames[0].pose, POSE, atol=1e-9)


def test_synchronizer_waits_for_transform_and_interpolates():
    synchronizer = ObservationSynchronizer(make_sensors_config())
    before = sensor_data.make_tf(T0 - 10 * MS, ("fr3_link0", "optical", make_pose((0, 0, 0))))
    assert not synchronize_messages(
        [sensor_data.make_camera_info(), before, *sensor_data.make_frame_messages(T0)], synchronizer
    )
    after = sensor_data.make_tf(T0 + 30 * MS, ("fr3_link0", "optical", make_pose((0.04, 0, 0))))
    assert synchronize_messages([after], synchronizer)[0].frames[0].pose[0, 3] == pytest.approx(
        0.01
    )


def test_clock_reset_clears_queues_and_keeps_static_transforms():
    synchronizer, later = ObservationSynchronizer(make_sensors_config()), T0 + 10 * SECOND
    synchronize_messages(
        [
            *sensor_data.make_calibration_messages(),
            *sensor_data.make_frame_messages(later),
            sensor_data.make_color_image(later + PERIOD),
        ],
        synchronizer,
    )
    observations = synchronize_messages(
        [*sensor_data.make_frame_messages(T0), *sensor_data.make_frame_messages(T0 + PERIOD)],
        synchronizer,
    )
    assert [observation.stamp_ns for observation in observations] == [T0, T0 + PERIOD]
    assert synchronizer.clock_reset_count == 1


@given(st.permutations(range(7)), st.sampled_from(["fr3_", "panda_", "fer_", "left_fr3_"]))
def test_joints_are_found_by_name(order, prefix):
    arm = sensor_data.make_joint_state(
        T0, FR3.home[order], [f"{prefix}joint{index + 1}" for index in order]
    )
    fingers = sensor_data.make_joint_state(
        T0, [0.02, 0.02], [f"{prefix}finger_joint1", f"{prefix}finger_joint2"]
    )
    (observation,) = synchronize_messages(
        [
            *sensor_data.make_calibration_messages(),
            fingers,
            arm,
            sensor_data.make_color_image(T0),
            sensor_data.make_depth_image(T0),
        ]
    )
    np.testing.assert_allclose(observation.hand.pose, FR3.forward_kinematics(FR3.home))
    assert observation.hand.width == 0.04


@pytest.mark.parametrize(
    "state",
    [
        sensor_data.make_joint_state(T0, FR3.home[:6], ARM_JOINT_NAMES[:6]),
        sensor_data.make_joint_state(T0, [np.nan] * 7),
    ],
)
def test_synchronizer_ignores_incomplete_joint_state(state):
    assert not synchronize_messages(
        [
            *sensor_data.make_calibration_messages(),
            sensor_data.make_joint_state(T0 - PERIOD),
            state,
            sensor_data.make_color_image(T0),
            sensor_data.make_depth_image(T0),
        ]
    )


def test_observation_rate_follows_slowest_camera_and_stops_on_dropout():
    cameras = {
        "a": {"color": "/cam/color/image_raw"},
        "b": {"color": "/b/image", "info": "/cam/color/camera_info"},
    }
    synchronizer = ObservationSynchronizer(
        SensorsConfig(base_frame="fr3_link0", joint_states="/joint_states", cameras=cameras)
    )
    messages = sensor_data.make_calibration_messages()
    for index in range(30):
        stamp = T0 + index * PERIOD
        messages += [
            sensor_data.make_joint_state(stamp + 5 * MS),
            sensor_data.make_color_image(stamp),
        ]
        if index % 3 == 0 and index < 15:
            messages.append(
                sensor_data.make_image("/b/image", stamp + 5 * MS, sensor_data.COLOR, "rgb8")
            )
    stamps = [
        [frame.stamp_ns - T0 for frame in observation.frames]
        for observation in synchronize_messages(messages, synchronizer)
    ]
    assert stamps == [[index * PERIOD, index * PERIOD + 5 * MS] for index in range(0, 15, 3)]
