"""A gripper that only the rig file describes."""

import numpy as np
import pytest
import yaml
from pydantic import ValidationError

from perception.config.rig import Rig, load_rig
from perception.control.constraints import ConstraintChecker
from perception.robots.franka import FR3
from perception.robots.registry import get_robot_model
from perception.sensors.joints import JointReader
from perception.utils.files import get_resource_path
from support.sensor_data import T0, make_joint_state

PATH = get_resource_path("launch/rigs/robotiq.yaml")
CONTENT = yaml.safe_load(PATH.read_text())
GEOMETRY = CONTENT["gripper_geometry"]


@pytest.mark.parametrize(("angle", "width"), [(0, 0.085), (0.39645, 0.0425), (0.7929, 0)])
def test_knuckle_angle_maps_to_width_and_back(angle, width):
    rig = load_rig(PATH)
    state = make_joint_state(T0, [angle], ["robotiq_85_left_knuckle_joint"]).decode()
    assert JointReader(rig).read_state("/robotiq/joint_states", state)[1] == pytest.approx(width)
    assert rig.finger_joint.compute_position(width) == pytest.approx(angle)


def test_geometry_sets_tcp_and_survives_saving(tmp_path):
    rig = Rig.model_validate(CONTENT | {"gripper_geometry": GEOMETRY | {"yaw": np.pi / 2}})
    flange = FR3.forward_kinematics(FR3.home, "link8")
    tcp = np.linalg.inv(flange) @ rig.robot_model.forward_kinematics(FR3.home)
    expected = [(0, -1, 0, 0), (1, 0, 0, 0), (0, 0, 1, 0.155)]
    np.testing.assert_allclose(tcp[:3], expected, atol=1e-12)
    rig.save(path := tmp_path / "rig.yaml")
    assert load_rig(path).robot_model is rig.robot_model


def test_example_matches_built_in_model():
    example, built_in = load_rig(PATH).robot_model, get_robot_model("fr3", "robotiq_2f85")
    assert example.gripper.joints == built_in.gripper.joints
    np.testing.assert_allclose(example.gripper.finger_box, built_in.gripper.finger_box)
    np.testing.assert_allclose(*(x.compute_sphere_centres(FR3.home) for x in (example, built_in)))


def test_keep_out_check_uses_geometry():
    below = FR3.forward_kinematics(FR3.home)[:3, 3] - (0, 0, 0.06)
    keep_out = {"box": {"min": tuple(below - 0.01), "max": tuple(below + 0.01)}}
    robotiq, hand = (
        ConstraintChecker(Rig.model_validate(content | {"keep_out": keep_out}))
        for content in (CONTENT, load_rig().model_dump())
    )
    assert hand.find_violation(FR3.home[None]) is None
    assert robotiq.find_violation(FR3.home[None]) == "a finger is at the keep-out box box"
    assert ConstraintChecker(load_rig(PATH)).find_violation(FR3.home[None]) is None


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"gripper_joint": None}, "needs `gripper_joint`, and no `gripper_model`"),
        ({"gripper_model": "franka_hand"}, "and no `gripper_model`"),
        ({"gripper_geometry": None}, "needs `gripper_joint` and `gripper_geometry`"),
        ({"gripper_geometry": GEOMETRY | {"tcp_offset": 0.05}}, "between 0 and `tcp_offset`"),
        ({"gripper_geometry": GEOMETRY | {"yaw": 45}}, "yaw"),
        ({"gripper": {"type": "franka_hand", "force": 100}}, "at most 70 N"),
    ],
)
def test_invalid_description_is_rejected(overrides, message):
    with pytest.raises(ValidationError, match=message):
        Rig.model_validate(CONTENT | overrides)
