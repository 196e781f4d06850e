import numpy as np
from scipy.spatial.transform import Rotation

from perception.datasets.lerobot.state_vector import decode_states, encode_states
from perception.geometry import make_pose


def test_encode_states_lists_position_rotation_columns_and_width():
    pose = make_pose((0.1, 0.2, 0.3), Rotation.from_euler("z", 90, degrees=True))
    expected = [0.1, 0.2, 0.3, 0, 1, 0, -1, 0, 0, 0.04]
    np.testing.assert_allclose(encode_states(pose, 0.04), expected, atol=1e-7)


def test_decode_states_orthonormalizes_columns():
    rng = np.random.default_rng(0)
    poses = make_pose(rng.random((5, 3)), Rotation.random(5, rng=rng))
    vectors = encode_states(poses, widths := rng.random(5))
    vectors[:, 6:9] = 0.5 * vectors[:, 6:9] + 0.1 * vectors[:, 3:6]
    vectors[:, 3:6] *= 2
    decoded_poses, decoded_widths = decode_states(vectors)
    np.testing.assert_allclose(decoded_poses, poses, atol=1e-6)
    np.testing.assert_allclose(decoded_widths, widths, atol=1e-6)
