import mujoco
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation, Slerp

from perception.geometry import compute_rotation_vector, displace_pose, interpolate_pose, make_pose
from perception.robots.franka import FR3
from perception.sim.scene import create_scene

joint_configurations = st.tuples(
    *(st.floats(a, b) for a, b in zip(FR3.limits.lower, FR3.limits.upper, strict=True))
).map(np.array)
MODEL = create_scene(np.random.default_rng(0)).compile()


@given(joint_configurations)
def test_pose_and_jacobian_match_mujoco(q):
    data = mujoco.MjData(MODEL)
    data.qpos[:7] = q
    mujoco.mj_forward(MODEL, data)
    hand = data.body("hand")
    rotation = hand.xmat.reshape(3, 3)
    tcp = hand.xpos + 0.1034 * rotation[:, 2]
    linear, angular = np.zeros((2, 3, MODEL.nv))
    mujoco.mj_jac(MODEL, data, linear, angular, tcp, hand.id)

    pose, jacobian = FR3.compute_jacobian(q)
    np.testing.assert_allclose(pose[:3], np.column_stack([rotation, tcp]), atol=1e-6)
    np.testing.assert_allclose(FR3.forward_kinematics(q[None])[0], pose)
    np.testing.assert_allclose(jacobian, np.vstack([linear, angular])[:, :7], atol=1e-6)


def test_joint_limits_match_mujoco():
    np.testing.assert_allclose(MODEL.jnt_range[:7].T, [FR3.limits.lower, FR3.limits.upper])


@given(st.lists(st.floats(-1, 1), min_size=6, max_size=6).map(np.array))
def test_inverse_kinematics_reaches_nearby_poses(offset):
    target = displace_pose(FR3.forward_kinematics(FR3.home), 0.1 * offset[:3], 0.3 * offset[3:])
    reached = FR3.forward_kinematics(FR3.inverse_kinematics(target, FR3.home, iterations=20))
    np.testing.assert_allclose(reached, target, atol=1e-4)


def test_inverse_kinematics_respects_limits_for_unreachable_pose():
    q = FR3.inverse_kinematics(make_pose((3, 0, 0.3)), FR3.home, iterations=50)
    assert ((q >= FR3.limits.lower) & (q <= FR3.limits.upper)).all()


def test_fr3_speed_limit_decreases_only_towards_joint_limit():
    q = FR3.home.copy()
    q[1] = 1.7918 - 0.1
    assert FR3.limits.compute_max_speed(q, np.ones(7))[1] == pytest.approx(
        np.sqrt(5.17 * 0.1) - 0.2
    )
    assert FR3.limits.compute_max_speed(q, -np.ones(7))[1] == 2.62


@given(st.integers(0, 1000), st.floats(0, 1))
def test_interpolate_pose_matches_slerp(seed, fraction):
    rotations = Rotation.random(2, rng=seed)
    start, end = make_pose([(0, 0, 0), (1, 2, 3)], rotations)
    expected = make_pose(np.multiply(fraction, (1, 2, 3)), Slerp([0, 1], rotations)(fraction))
    np.testing.assert_allclose(interpolate_pose(start, end, fraction), expected, atol=1e-9)
    np.testing.assert_allclose(
        displace_pose(start, end[:3, 3], compute_rotation_vector(start, end)), end, atol=1e-9
    )
