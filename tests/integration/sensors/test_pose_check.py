from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from perception.config.calibration_files import ExtrinsicsConfig
from perception.config.rig import CameraConfig, load_rig
from perception.geometry import displace_pose, make_look_at_pose, make_pose
from perception.robots.franka import FR3
from perception.sensors.pose_check import check_pose
from perception.sensors.synchronizer import ObservationSynchronizer
from perception.sim import drivers
from perception.sim.tasks import PlaceTask
from support.data import load_shelf_observations
from support.sensor_data import T0, synchronize_messages

# Columns: the optical frame's x (right), y (down) and z (forward) in a body frame.
BODY_FROM_OPTICAL = make_pose((0, 0, 0), Rotation.from_matrix([[0, 0, 1], [-1, 0, 0], [0, -1, 0]]))
ON_WRIST = make_look_at_pose((0.06, 0, -0.05), (0.03, 0.001, 0.3))


@pytest.fixture(scope="module")
def observation():
    """From the default camera, one that sees the whole arm, and one on the wrist."""
    rig = load_rig()
    mounts = {
        "far": ExtrinsicsConfig.from_pose(make_look_at_pose((1.2, -0.9, 0.8), (0.3, 0, 0.2))),
        "wrist": ExtrinsicsConfig.from_pose(ON_WRIST).model_copy(update={"parent": "fr3_hand_tcp"}),
    }
    extra_cameras = {
        n: CameraConfig(color=f"{n}/color/image", depth=f"{n}/depth/image", pose=m)
        for n, m in mounts.items()
    }
    rig = rig.model_copy(update={"cameras": rig.cameras | extra_cameras})
    world = PlaceTask(rig, 3, T0).world
    (observation,) = synchronize_messages(
        [
            drivers.make_joint_state_message(world, rig),
            *drivers.capture_camera_messages(world, rig),
        ],
        ObservationSynchronizer(rig),
    )
    world.close()
    return observation


def check_modified_pose(observation, camera_index, pose, single_camera=True):
    frames = list(observation.frames)
    frames[camera_index] = replace(frames[camera_index], pose=pose)
    if single_camera:
        frames, camera_index = [frames[camera_index]], 0
    return check_pose("c", replace(observation, frames=tuple(frames)), camera_index, FR3)


@pytest.mark.parametrize("camera_index", range(3))
@pytest.mark.parametrize("single_camera", [True, False])
def test_check_pose_neither_fails_nor_confirms_a_true_pose(
    observation, camera_index, single_camera
):
    assert (
        check_modified_pose(
            observation, camera_index, observation.frames[camera_index].pose, single_camera
        ).level
        == "warn"
    )


@pytest.mark.parametrize(
    ("corrupt_pose", "expected_text"),
    [
        (np.linalg.inv, "is inverted"),
        (lambda pose: pose @ BODY_FROM_OPTICAL, "attached to camera_link"),
        (lambda pose: pose @ np.linalg.inv(BODY_FROM_OPTICAL), "body frame"),
        (lambda pose: displace_pose(pose, np.zeros(3), np.array([0.14, 0, 0])), "tilted by 8°"),
    ],
)
def test_check_pose_identifies_common_errors(observation, corrupt_pose, expected_text):
    level, text = check_modified_pose(observation, 0, corrupt_pose(observation.frames[0].pose))
    assert level == "FAIL"
    assert expected_text in text


def test_check_pose_identifies_inverted_wrist_calibration(observation):
    assert (
        "is inverted"
        in check_modified_pose(observation, 2, observation.hand.pose @ np.linalg.inv(ON_WRIST)).text
    )


def test_check_pose_detects_translation_from_arm_and_second_camera(observation):
    shifted_pose = make_pose((0.25, 0.25, 0)) @ observation.frames[1].pose
    assert "empty space where the arm is" in check_modified_pose(observation, 1, shifted_pose).text
    lowered_pose = make_pose((0, 0, -0.05)) @ observation.frames[0].pose
    assert (
        "another camera sees"
        in check_modified_pose(observation, 0, lowered_pose, single_camera=False).text
    )


def test_check_pose_accepts_real_shelf_views():
    assert "FAIL" not in [
        check_pose("c", observation, 0, FR3).level for observation in load_shelf_observations()
    ]
