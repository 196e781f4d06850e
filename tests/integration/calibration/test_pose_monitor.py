from dataclasses import replace
from functools import cache

import cv2
import mujoco
import numpy as np
import pytest
from benchmarks.pose_verification import (
    ERROR_KINDS,
    Playback,
    apply_error,
    capture_observations,
    create_rig,
    create_world,
    move_hand,
    run_slip,
    sample_large_error,
)
from scipy.spatial.transform import Rotation

from perception.calibration.diagnosis import check_camera_poses
from perception.config.calibration_files import ExtrinsicsConfig
from perception.geometry import make_look_at_pose, make_pose
from perception.intrinsics import Intrinsics
from perception.sensors.depth_geometry import project_points
from perception.sim.rendering import to_mujoco_camera_pose

IDENTITY = np.eye(4)
CALIBRATION_ERROR = make_pose((0.006, -0.008, 0), Rotation.from_euler("y", 1, degrees=True))
TABLE_ONLY = ExtrinsicsConfig.from_pose(make_look_at_pose((0.7, -0.5, 0.5), (0.75, 0.1, 0)))


def update_camera(rig, name, **changes):
    cameras = rig.cameras | {name: rig.cameras[name].model_copy(update=changes)}
    return rig.model_copy(update={"cameras": cameras})


def capture_rig(rig, seed=7000, detailed=False, slip=IDENTITY):
    """`slip` moves the last camera on its mount, and the observations do not report it."""
    world = create_world(rig, seed, detailed)
    name, camera = [*rig.cameras.items()][-1]
    world.model.camera(name).pos, world.model.camera(name).quat = to_mujoco_camera_pose(
        camera.pose.pose @ slip
    )
    mujoco.mj_camlight(world.model, world.data)
    observations = capture_observations(world, rig, 4)
    world.close()
    return observations


@cache
def capture_default(cameras=("front",), seed=7000, detailed=False):
    rig = create_rig("default", seed, cameras)
    return rig, capture_rig(rig, seed, detailed)


def get_fault(rig, observations, error=IDENTITY, depth_bias=0.0):
    """The fault of the last camera, with `error` in its pose."""
    playback = Playback(rig)
    perturbed = [apply_error(x, -1, error, depth_bias) for x in observations]
    playback.feed_observations(perturbed, 12 * len(rig.cameras))
    return playback.monitor.get_fault([*rig.cameras][-1])


def start_playback(rig, observations):
    playback = Playback(rig)
    playback.feed_observations(observations, 45)
    assert not any(map(playback.monitor.get_fault, rig.cameras))
    return playback


def map_frames(observations, function):
    return [replace(x, frames=tuple(map(function, x.frames))) for x in observations]


def test_monitor_reports_fault_before_first_frame():
    assert "not confirmed" in Playback(create_rig("default", 0)).monitor.get_fault("front")


@pytest.mark.parametrize("detailed", [False, True])
@pytest.mark.parametrize("simulated", [False, True])
def test_monitor_confirms_correct_pose_with_either_arm_model(detailed, simulated):
    rig, observations = capture_default(detailed=detailed)
    rig = rig.model_copy(update={"simulated": simulated})
    assert get_fault(rig, observations, CALIBRATION_ERROR, 0.01) is None


@pytest.mark.parametrize("cameras", [("front",), ("front", "wrist")])
@pytest.mark.parametrize("kind", ERROR_KINDS)
def test_wrong_pose_is_not_confirmed(cameras, kind):
    rig, observations = capture_default(cameras)
    rng = np.random.default_rng(ERROR_KINDS.index(kind))
    fault = get_fault(rig, observations, sample_large_error(rng, kind, observations[0], -1))
    assert "`verify_pose: false`" in fault


def test_fault_reports_error_magnitude():
    fault = get_fault(*capture_default(), make_pose((0.06, 0, 0)))
    assert "is wrong" in fault
    assert float(fault.split("differs by ")[1].split()[0]) == pytest.approx(60, abs=8)


@pytest.mark.parametrize(
    ("cameras", "seed", "degrees"),
    [(("front", "wrist"), 4, -15), (("front", "wrist"), 60, 15), (("wrist",), 54, -60)],
    ids=["another object", "the other finger", "the round base"],
)
def test_coincidental_match_does_not_confirm_a_wrist_pose(cameras, seed, degrees):
    rig, observations = capture_default(cameras, seed)
    pose = observations[0].frames[-1].pose
    rotation = make_pose((0, 0, 0), Rotation.from_euler("z", degrees, degrees=True))
    assert get_fault(rig, observations, np.linalg.inv(pose) @ rotation @ pose)
    assert get_fault(rig, observations) is None


def test_table_only_view_requires_verify_pose_false():
    rig = update_camera(create_rig("default", 0), "front", pose=TABLE_ONLY)
    observations = capture_rig(rig)
    assert "does not see the arm" in get_fault(rig, observations)
    (finding,) = check_camera_poses(rig, observations)
    assert finding.level == "FAIL"
    assert "`verify_pose: false`" in finding.text

    rig = update_camera(rig, "front", verify_pose=False)
    assert get_fault(rig, observations) is None
    assert [finding.level for finding in check_camera_poses(rig, observations)] == ["warn"]


def test_camera_without_depth_requires_verify_pose_false():
    rig, observations = capture_default()
    rig = update_camera(rig, "front", depth=None)
    observations = map_frames(observations, lambda frame: replace(frame, depth=None))
    assert "no `depth`" in get_fault(rig, observations)
    assert [finding.level for finding in check_camera_poses(rig, observations)] == ["FAIL"]
    assert get_fault(update_camera(rig, "front", verify_pose=False), observations) is None


@pytest.mark.parametrize("distortion", [(), (0.01, 0, 0, 0, 0)])
def test_blank_frames_are_not_confirmed(distortion):
    def clear_frame(frame):
        intrinsics = replace(frame.intrinsics, distortion=distortion)
        return replace(frame, color=0 * frame.color, depth=0 * frame.depth, intrinsics=intrinsics)

    rig, observations = capture_default(("front", "wrist"))
    assert "not confirmed" in get_fault(rig, map_frames(observations, clear_frame))


def test_confirmed_camera_confirms_another_through_shared_objects():
    mount = ExtrinsicsConfig.from_pose(make_look_at_pose((0.45, -0.55, 0.5), (0.56, 0, 0)))
    rig = update_camera(create_rig("default", 0, ("front", "side")), "side", pose=mount)
    observations = capture_rig(rig)
    assert get_fault(rig, observations) is None
    assert get_fault(rig, observations, make_pose((0.05, 0, 0)))
    alone = rig.model_copy(update={"cameras": {"side": rig.cameras["side"]}})
    assert get_fault(alone, [replace(x, frames=x.frames[1:]) for x in observations])


def test_tilts_over_the_table_confirm_a_wrist_camera():
    rig = create_rig("default", 0, ("wrist",)).model_copy(update={"table": 0.0})
    world, playback, faults = create_world(rig, 7000), Playback(rig), []
    for tilt in [(0, 0, 0), (0.4, 0, 0), (-0.4, 0, 0), (0, 0.3, 0), (0, -0.4, 0)]:
        move_hand(world, (0.55, 0, 0.25), tilt)
        playback.feed_observations(capture_observations(world, rig, 4), 24)
        faults.append(playback.monitor.get_fault("wrist"))
    world.close()
    assert faults[0]
    assert faults[-1] is None


@pytest.mark.parametrize(
    ("error", "level", "text"),
    [
        (IDENTITY, "ok", "is confirmed"),
        (make_pose((0.1, 0, 0)), "FAIL", "is wrong"),
        (make_pose((0.4, 0, 0)), "FAIL", "empty space where the arm is"),
        (make_pose((0, 0, 0), Rotation.from_quat((-0.5, 0.5, -0.5, 0.5))), "FAIL", "camera_link"),
    ],
)
def test_doctor_agrees_with_the_monitor(error, level, text):
    rig, observations = capture_default()
    (finding,) = check_camera_poses(rig, [apply_error(x, 0, error) for x in observations])
    assert finding.level == level
    assert text in finding.text
    assert (get_fault(rig, observations, error) is None) == (level == "ok")


@pytest.mark.parametrize(
    "slip",
    [make_pose((0.02, 0, 0)), make_pose((0, 0, 0), Rotation.from_euler("z", 5, degrees=True))],
    ids=["2 cm", "5 degrees of roll"],
)
def test_monitor_reports_wrist_slip_until_pose_is_restored(slip):
    rig, observations = capture_default(("front", "wrist"))
    playback = start_playback(rig, observations)
    playback.feed_observations(capture_rig(rig, slip=slip), 75)
    assert "slipped" in playback.monitor.get_fault("wrist")
    assert playback.monitor.get_shift("wrist") > 0.012
    assert playback.monitor.get_fault("front") is None
    playback.feed_observations(observations, 30)
    assert playback.monitor.get_fault("wrist") is None


@pytest.mark.parametrize("degrees", [2, 25])
def test_pan_is_detected_with_the_arm_out_of_view(degrees):
    rig = update_camera(create_rig("default", 0), "front", pose=TABLE_ONLY, verify_pose=False)
    playback = start_playback(rig, capture_rig(rig))
    pan = Rotation.from_rotvec(np.radians(degrees) * TABLE_ONLY.pose[2, :3])
    playback.feed_observations(capture_rig(rig, slip=make_pose((0, 0, 0), pan)), 45)
    assert "bumped" in playback.monitor.get_fault("front")


@pytest.mark.parametrize(
    "disturb",
    [
        lambda frame: replace(frame, color=frame.color // 2),
        lambda frame: replace(frame, color=0 * frame.color),
        lambda frame: replace(frame, depth=0 * frame.depth),
        lambda frame: replace(
            frame, color=cv2.flip(frame.color, -1), depth=np.minimum(frame.depth, 250)
        ),
    ],
    ids=["dim light", "darkness", "no depth", "occlusion"],
)
def test_monitor_ignores_image_disturbance(disturb):
    rig, observations = capture_default(("front", "wrist"))
    playback, disturbed = start_playback(rig, observations), map_frames(observations, disturb)
    for _ in range(10):
        playback.feed_observations(disturbed, 5)
        assert not any(map(playback.monitor.get_fault, rig.cameras))


def test_monitor_ignores_simulator_reset():
    rig, observations = capture_default(("front", "wrist"))
    playback = start_playback(rig, observations)
    for _ in range(10):
        playback.feed_observations(capture_default(("front", "wrist"), 4)[1], 5)
        assert not any(map(playback.monitor.get_fault, rig.cameras))


def test_wrist_slip_in_mid_task_is_detected():
    assert 0 < run_slip(("place", 0, "wrist", 0.02, 0)) < 2


@pytest.mark.parametrize("fisheye", [False, True])
def test_project_points_inverts_distorted_rays(fisheye):
    intrinsics = Intrinsics(640, 480, 500, 500, 320, 240, (-0.2, 0.02, 0.001, 0.001), fisheye)
    pixels = np.array([[5.0, 5], [320, 100], [630, 470]])
    points = np.r_[intrinsics.compute_rays(*pixels.T), [[0, 0, -1], [2.5, 0, 1]]]
    projected, is_in_view = project_points(intrinsics, points)
    assert projected[:3] == pytest.approx(pixels, abs=0.01)
    assert is_in_view.tolist() == [True, True, True, False, False]
