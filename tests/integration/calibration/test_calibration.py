from dataclasses import replace

import numpy as np
import pytest
import yaml
from benchmarks.calibration import measure_detection_delay, render_calibration_frames

from perception.calibration.extrinsics_monitor import ExtrinsicsMonitor
from perception.calibration.procedure import calibrate_camera
from perception.cli.main import main
from perception.config.calibration_files import ExtrinsicsConfig
from perception.config.rig import load_rig
from perception.errors import PerceptionError
from perception.geometry import compute_rotation_vector
from perception.robots.franka import FR3
from perception.sim.camera_poses import add_calibration_error
from perception.sim.collect import DemonstrationStyle, collect_demonstrations
from perception.sim.episode import EpisodeConfig

CAMERA = load_rig().cameras["front"]


def assert_pose_close(pose, true_pose):
    assert np.linalg.norm((pose - true_pose)[:3, 3]) < 0.003
    assert np.degrees(np.linalg.norm(compute_rotation_vector(pose, true_pose))) < 0.5


@pytest.mark.parametrize("seed", [7000, 7001])
@pytest.mark.parametrize("name", ["front", "wrist"])
def test_calibrate_camera_finds_pose_and_mount_without_initial_estimate(name, seed):
    true_pose, frames = render_calibration_frames(seed, name)
    result = calibrate_camera(FR3, frames, CAMERA, simulated=False)
    assert result.is_on_wrist == (name == "wrist")
    assert_pose_close(result.pose, true_pose)


@pytest.mark.parametrize(
    "corrupt_frames",
    [
        lambda frames: [replace(f, joints=frames[i - 1].joints) for i, f in enumerate(frames)],
        lambda frames: [replace(frame, depth_scale=0.00115) for frame in frames],
        lambda frames: [replace(frame, depth=frames[0].depth) for frame in frames],
        lambda frames: [replace(frame, depth=0 * frame.depth) for frame in frames],
        lambda frames: frames[:5] + render_calibration_frames(7004, "front")[1][:5],
        lambda frames: frames[:3],
    ],
    ids=["late joints", "wrong scale", "frozen", "no depth", "moved camera", "few samples"],
)
def test_calibrate_camera_rejects_corrupt_frames(corrupt_frames):
    with pytest.raises(PerceptionError):
        calibrate_camera(
            FR3,
            corrupt_frames(render_calibration_frames(7003, "front")[1]),
            CAMERA,
            simulated=False,
        )


def test_calibrate_command_prints_rig_pose(tmp_path, capsys):
    collect_demonstrations(
        EpisodeConfig("order", "60"), range(7000, 7001), tmp_path, DemonstrationStyle(rate=2)
    )
    rig = (bag := next(tmp_path.iterdir())) / "rig.yaml"
    content = yaml.safe_load(rig.read_text())
    content["cameras"]["front"]["pose"] = "tf"
    (uncalibrated_rig := tmp_path / "unknown.yaml").write_text(yaml.safe_dump(content))
    assert main(["calibrate", str(bag), "--rig", str(uncalibrated_rig)]) == 0
    output = capsys.readouterr().out
    assert "residual" in output
    true_pose = add_calibration_error(load_rig(rig), 7000).cameras["front"].pose
    assert_pose_close(ExtrinsicsConfig(**yaml.safe_load(output)["pose"]).pose, true_pose.pose)


def test_extrinsics_monitor_detects_shift_within_2_s_without_false_positive():
    assert 0 < measure_detection_delay(7000) <= 2
    assert 0 < measure_detection_delay(7000, size=0.2) <= 2
    assert np.isnan(measure_detection_delay(7000, size=0))


def test_extrinsics_monitor_ignores_occlusion():
    (true_pose, frames), monitor = (
        render_calibration_frames(7000, "front", False, 30),
        ExtrinsicsMonitor(FR3, 0.012, True),
    )
    for index, frame in enumerate(frames):
        depth = np.full_like(frame.depth, 400)
        monitor.update(replace(frame, depth=depth, pose=true_pose, stamp_ns=index * 10**9))
        assert monitor.fault is None
