import json

import numpy as np
import pytest

from perception.config.rig import load_rig
from perception.datasets.lerobot.state_vector import encode_states
from perception.policies.remote.config import PRESET_NAMES, ServerError
from perception.policies.remote.presets import create_preset
from perception.robots.franka import FR3
from support.data import get_external_data_path
from support.policy_server import LEROBOT_METADATA, make_observation

OBSERVATION = make_observation()
STATE = encode_states(OBSERVATION.hand.pose, 0.08)


def read_actions(name, actions, observation=OBSERVATION):
    preset = create_preset(name, load_rig(), LEROBOT_METADATA if name == "lerobot" else {})
    return preset.read_reply({"actions": actions}, observation)


def test_droid_preset_clips_and_integrates_velocities():
    actions = np.zeros((3, 8))
    actions[:, 0], actions[:, 7] = (1.3, 1, -0.5), (0.1, 0.49, 0.51)
    chunk = read_actions(None, actions)
    np.testing.assert_allclose(chunk.times, [1 / 15, 2 / 15, 3 / 15])
    np.testing.assert_allclose(chunk.joints[:, 0] - FR3.home[0], [0.055, 0.11, 0.0825])
    assert chunk.widths.tolist() == [0.08, 0.08, 0]


def test_droid_preset_reproduces_recorded_motion():
    errors, motions = [], []
    for path in get_external_data_path("droid").glob("annotation/*/*.json"):
        episode = json.loads(path.read_text())
        q = np.array(episode["observation.state.joint_position"])
        actions = np.c_[episode["action.joint_velocity"], episode["action.gripper_position"]]
        for start in range(0, len(q) - 8, 8):
            chunk = read_actions("droid", actions[start : start + 8], make_observation(q=q[start]))
            errors.append(chunk.joints[-1] - q[start + 8])
            motions.append(q[start + 8] - q[start])
    assert np.linalg.norm(errors) < 0.45 * np.linalg.norm(motions)


def test_joint_position_preset_takes_absolute_angles():
    chunk = read_actions("droid-joint-position", [[*(FR3.home + 0.02), 1]])
    np.testing.assert_allclose(chunk.joints, [FR3.home + 0.02])


def test_lerobot_preset_uses_keys_of_exported_data_set():
    preset = create_preset(None, load_rig(), LEROBOT_METADATA)
    expected = {
        "observation.images.front": OBSERVATION.frames[0].color,
        "observation.state": STATE,
        "observation.joint_positions": FR3.home.astype(np.float32),
        "task": "wave",
    }
    np.testing.assert_equal(preset.build_request(OBSERVATION, "wave"), expected)
    actions = np.tile(STATE, (3, 1))
    actions[:, 3:9] *= 0.9
    actions[:, 9] = -0.004, 0.03, 0.09
    chunk = preset.read_reply({"actions": actions}, OBSERVATION)
    np.testing.assert_allclose(chunk.poses, [OBSERVATION.hand.pose] * 3, atol=1e-6)
    np.testing.assert_allclose([chunk.times, chunk.widths], [[0.1, 0.2, 0.3], [0, 0.03, 0.08]])
    assert chunk.is_width_continuous


@pytest.mark.parametrize(
    ("name", "actions", "reason"),
    [
        ("droid", np.zeros((10, 7)), r"shape is \(10, 7\), not \(1 to 1000, 8\)"),
        ("droid", np.zeros((0, 8)), "shape is"),
        ("droid", np.zeros(8), "shape is"),
        ("droid", "left", "not an array of numbers"),
        ("droid", [[0] * 8, [0]], "inhomogeneous"),
        ("droid", np.full((10, 8), np.nan), "NaN"),
        ("droid", [[*FR3.home, 0]], "use the preset droid-joint-position"),
        ("droid-joint-position", np.zeros((10, 8)), "use the preset droid$"),
        ("lerobot", [STATE * 1000], "use metres and radians"),
        ("lerobot", np.zeros((1, 10)), "rotation matrix"),
        ("lerobot", [[0.01, 0, 0, *STATE[3:]]], "move the hand by 0.5. m in one step"),
        ("lerobot", [[*STATE[:9], 1]], "gripper width of 1.00"),
    ],
)
def test_read_reply_rejects_invalid_actions(name, actions, reason):
    with pytest.raises(ServerError, match=reason):
        read_actions(name, actions)


@pytest.mark.parametrize(
    ("name", "metadata", "reason"),
    [
        (None, {"preset": "aloha"}, f"expected one of {', '.join(PRESET_NAMES)}"),
        ("droid", LEROBOT_METADATA, "preset is lerobot, not droid"),
        ("lerobot", {}, "needs `fps`"),
        (None, {"fps": float("nan")}, "needs `fps`"),
        (None, {"open_loop_horizon": "8"}, "needs `open_loop_horizon`"),
    ],
)
def test_create_preset_rejects_invalid_metadata(name, metadata, reason):
    with pytest.raises(ServerError, match=reason):
        create_preset(name, load_rig(), metadata)
