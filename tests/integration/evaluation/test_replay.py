import json
import tracemalloc
from dataclasses import replace

import cv2
import numpy as np
import pytest
from torch.nn import functional as F

from perception.cli.main import main
from perception.config.rig import load_rig
from perception.datasets.recording import Recording, find_bags
from perception.evaluation import policy_evaluator
from perception.evaluation import replay as replay_module
from perception.geometry import transform_points
from perception.policies.hold import HoldReason
from perception.ros_io.messages import STRING, build_message, pack_message
from perception.sensors.registration import to_metres
from perception.vision.pipeline import VisionPipeline
from perception.vision.samples import load_sample_observations
from support import sensor_data
from support.data import ROOT, get_external_data_path, load_shelf_observations
from support.disk import limit_file_size, read_tree
from support.lerobot_data import make_joint_state, write_dataset
from support.policy_server import move_sideways, serve_function
from support.sensor_data import MS, T0, write_bag


@pytest.fixture
def replay_command(stack, monkeypatch, tmp_path):
    # Reuse the session's loaded engines.
    monkeypatch.setattr(replay_module, VisionPipeline.__name__, lambda *_: stack.vision)
    monkeypatch.setattr(replay_module, "create_policy", lambda *_: stack.policy)
    monkeypatch.setattr(stack.policy, "is_enabled", True)  # restored after the test

    def run(*argv, output_directory=tmp_path / "out"):
        assert main(["replay", *map(str, argv), "--out", str(output_directory)]) == 0
        return output_directory, json.loads((output_directory / "summary.json").read_text())

    return run


def test_replay_tokens_lie_on_measured_surfaces(replay_command):
    output_directory, summary = replay_command(get_external_data_path("shelf_bag"), "--tokens")
    tokens, distances = np.load(output_directory / "tokens.npz"), []
    assert summary["frames"] == len(np.load(output_directory / "actions.npz")["stamp_ns"]) == 15
    assert tokens["stamp_ns"].tolist() == [
        observation.stamp_ns for observation in load_shelf_observations()
    ]
    assert tokens["features"].shape[:2] == tokens["xyz"].shape[:2]
    for xyz, observation in zip(tokens["xyz"], load_shelf_observations(), strict=True):
        (frame,) = observation.frames
        points = transform_points(np.linalg.inv(frame.pose), xyz[np.isfinite(xyz[:, 0])])
        u, v, _ = np.rint(points @ frame.intrinsics.matrix.T / points[:, 2:]).astype(int).T
        distances += list(np.abs(to_metres(frame.depth, 0.001)[v, u] - points[:, 2]))
    assert len(distances) > 0.25 * tokens["xyz"][..., 0].size
    assert max(distances) < 1e-4


def test_shelf_rig_pose_matches_view_7():
    observations = list(
        Recording(
            get_external_data_path("shelf_bag"), load_rig(get_external_data_path("shelf_rig.yaml"))
        )
    )
    np.testing.assert_allclose(
        observations[0].frames[0].pose, load_shelf_observations()[7].frames[0].pose, atol=1e-4
    )


def encode_camera_messages(rig, color, depth, frame, stamp):
    """Yield a shelf frame's messages as a bundled rig's camera and a codec would publish them."""
    camera, bgr = rig.cameras["front"], cv2.cvtColor(frame.color, cv2.COLOR_RGB2BGR)
    units, _, codec = depth.partition(" ")
    pixels = frame.depth if units == "mm" else to_metres(frame.depth, 0.001)
    yield sensor_data.make_joint_state(stamp, topic="/franka/joint_states")
    yield sensor_data.make_tf(stamp, ("fr3_link0", "optical", frame.pose))
    yield sensor_data.make_camera_info(
        stamp, frame.intrinsics, camera.color.rsplit("/", 1)[0] + "/camera_info"
    )
    if color in ("png", "jpeg"):
        data = sensor_data.encode_image(f".{color}", bgr)
        yield sensor_data.make_compressed_image(
            f"{camera.color}/compressed", stamp, data, f"rgb8; {color} compressed bgr8"
        )
    else:
        encodings = {
            "rgb8": frame.color,
            "bgr8": bgr,
            "bgra8": cv2.cvtColor(bgr, cv2.COLOR_BGR2BGRA),
        }
        yield sensor_data.make_image(camera.color, stamp, encodings[color], color)
    if codec:
        yield sensor_data.make_compressed_depth(
            f"{camera.depth}/compressedDepth", stamp + 2 * MS, pixels, codec
        )
    else:
        yield sensor_data.make_image(
            camera.depth, stamp + 2 * MS, pixels, "16UC1" if units == "mm" else "32FC1"
        )


@pytest.mark.parametrize(
    ("camera", "color", "depth"),
    [
        ("realsense", "rgb8", "mm"),
        ("realsense", "png", "mm png"),
        ("realsense", "jpeg", "mm rvl"),
        ("zed", "bgra8", "m"),
        ("zed", "png", "m png"),
        ("zed", "bgr8", "m rvl"),
        ("orbbec", "rgb8", "mm"),
    ],
)
def test_tokens_match_reference_for_each_camera_encoding(stack, tmp_path, camera, color, depth):
    rig, reference = load_rig(ROOT / f"launch/rigs/{camera}.yaml"), load_shelf_observations()[::7]
    messages = [
        m
        for observation in reference
        for m in encode_camera_messages(
            rig, color, depth, observation.frames[0], observation.stamp_ns
        )
    ]
    bag = write_bag(tmp_path / "bag", messages)
    for sensors in (rig, None):
        for actual, original in zip(Recording(bag, sensors), reference, strict=True):
            tokens, expected = stack.vision(actual), stack.vision(original)
            np.testing.assert_allclose(tokens.grids(), expected.grids(), atol=0.003)
            cosine = F.cosine_similarity(tokens.features, expected.features, dim=-1).mean()
            assert cosine > (0.97 if color == "jpeg" else 0.9999)


def test_replay_beats_zero_motion_baseline_and_is_deterministic(
    replay_command, demonstrations, tmp_path
):
    output_directory, summary = replay_command(demonstrations)
    assert len(summary["bags"]) == 3
    max_ratios = {
        "position_mm": 0.3,
        "direction_deg": 0.3,
        "gripper_wrong_pct": 0.3,
        "rotation_deg": 1,
    }
    for metric, max_ratio in max_ratios.items():
        errors = [bag["error"][metric] for bag in summary["bags"]]
        assert sum(e["policy"] for e in errors) < max_ratio * sum(e["stand_still"] for e in errors)
    page = (output_directory / "report.html").read_text()
    assert page.count("data:image/jpeg") == 24
    assert "http" not in page

    single_output, _ = replay_command(
        find_bags([demonstrations])[1], "--rerun", output_directory=tmp_path / "alone"
    )
    first, second = (
        np.load(next(directory.rglob("actions.npz")))
        for directory in (next(output_directory.glob("001_*")), single_output)
    )
    np.testing.assert_array_equal(first["poses"], second["poses"])
    assert (single_output / "replay.rrd").stat().st_size > 1_000_000


def test_report_notes_missing_depth_and_escapes_user_text(replay_command, tmp_path):
    instruction = pack_message(
        "/perception/instruction", build_message(STRING, "<script>alert(1)</script>"), T0
    )
    bag = write_bag(
        tmp_path / "<b>bag",
        [
            *sensor_data.make_calibration_messages(),
            instruction,
            sensor_data.make_joint_state(T0),
            sensor_data.make_color_image(T0),
        ],
    )
    output_directory, _ = replay_command(bag, "--tokens")
    tokens, page = (
        np.load(output_directory / "tokens.npz"),
        (output_directory / "report.html").read_text(),
    )
    assert np.isnan(tokens["xyz"]).all()
    assert np.isfinite(tokens["features"]).all()
    assert "its tokens are 2D" in page
    assert "&lt;script&gt;" in page
    assert "<script>" not in page
    assert "<b>" not in page


def test_replay_reads_all_frames_of_looping_bag_without_metadata(replay_command, tmp_path):
    loop = [
        m for index in range(10) for m in sensor_data.make_frame_messages(T0 + index * 100 * MS)
    ]
    twice = [m._replace(received_ns=T0 + index * 33 * MS) for index, m in enumerate(loop * 2)]
    bag = write_bag(tmp_path / "bag", [*sensor_data.make_calibration_messages(), *twice])
    (bag / "metadata.yaml").unlink()
    output_directory, summary = replay_command(bag)
    assert (summary["frames"], summary["partial"]) == (20, True)
    assert "partial" in (output_directory / "report.html").read_text()


def test_replay_memory_is_independent_of_bag_length(replay_command, tmp_path):
    peaks = []
    for frames in (10, 100, 400):  # the first run includes import allocations
        messages = (
            m
            for index in range(frames)
            for m in sensor_data.make_frame_messages(T0 + index * 33 * MS)
        )
        bag = write_bag(
            tmp_path / f"bag{len(peaks)}", [*sensor_data.make_calibration_messages(), *messages]
        )
        tracemalloc.start()
        replay_command(bag, "--tokens")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 3_000_000  # the extra frames' tokens total 90 MB


def test_replay_keeps_previous_output_on_full_disk_and_then_replaces_it(
    replay_command, tmp_path, capsys
):
    bags = [
        write_bag(
            tmp_path / name,
            [*sensor_data.make_calibration_messages(), *sensor_data.make_frame_messages(T0)],
        )
        for name in "ab"
    ]
    output_directory, _ = replay_command(*bags, "--tokens")
    before = read_tree(output_directory)
    assert "001_b/tokens.npz" in before
    with limit_file_size(50_000):
        assert main(["replay", str(bags[0]), "--tokens", "--out", str(output_directory)]) == 1
    assert (
        f"perception: {output_directory}: File too large. Free some space"
        in capsys.readouterr().err
    )
    assert read_tree(output_directory) == before
    replay_command(bags[0])
    assert {path.name for path in output_directory.iterdir()} == {
        "actions.npz",
        "report.html",
        "summary.json",
    }


def test_replay_reports_failed_rerun_write(replay_command, tmp_path, capsys):
    pytest.importorskip("rerun")
    messages = (
        m for index in range(20) for m in sensor_data.make_frame_messages(T0 + index * 33 * MS)
    )
    bag = write_bag(tmp_path / "bag", [*sensor_data.make_calibration_messages(), *messages])
    with limit_file_size(200_000):
        assert main(["replay", str(bag), "--rerun", "--out", str(tmp_path / "out")]) == 1
    assert f"perception: {tmp_path}/out: File too large" in capsys.readouterr().err


def test_replay_rejects_oversized_frames_before_writing(tmp_path, capsys):
    huge = sensor_data.make_image(
        "/cam/color/image_raw", T0, sensor_data.COLOR, "rgb8", width=20_000, height=20_000
    )
    bag = write_bag(
        tmp_path / "bag",
        [*sensor_data.make_calibration_messages(), sensor_data.make_joint_state(T0), huge],
    )
    assert main(["replay", str(bag), "--out", str(tmp_path / "out")]) == 1
    assert "past the limit of 4096×2160" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_policy_evaluator_does_not_latch_long_wait(stack, replay_command):
    evaluator = policy_evaluator.PolicyEvaluator(stack.policy)
    observation = load_sample_observations(1)[0]
    stack.reset()
    stack.policy.set_instruction("put the red cube in the tray")
    for second in range(6):
        evaluator(stack.vision(replace(observation, stamp_ns=T0 + second * 1000 * MS)))
        assert stack.policy.hold_reason is HoldReason.TARGET_NOT_FOUND
    assert not stack.policy.is_latched


def test_lossless_export_replays_as_its_bag(replay_command, tmp_path):
    bag = get_external_data_path("shelf_bag")
    assert main(["export", str(bag), "--crf", "0", "--out", str(tmp_path / "dataset")]) == 0
    (bag_directory, bag_summary), (directory, summary) = (
        replay_command(path, "--tokens", output_directory=tmp_path / f"{path.name}_report")
        for path in (bag, tmp_path / "dataset")
    )
    for name in ("actions.npz", "tokens.npz"):
        np.testing.assert_equal(
            dict(np.load(directory / name)), dict(np.load(bag_directory / name))
        )
    for key in ("name", "frames", "error", "instruction"):
        assert summary["bags"][0][key] == bag_summary["bags"][0][key]


def test_replay_notes_what_lerobot_data_set_lacks(replay_command, tmp_path):
    _, summary = replay_command(write_dataset(tmp_path / "data", make_joint_state()))
    assert [bag["name"] for bag in summary["bags"]] == ["data_000000", "data_000001"]
    notes = " ".join(summary["bags"][0]["notes"])
    assert "The cameras are uncalibrated" in notes
    assert "Camera front has no depth" in notes


def test_replay_scores_policy_server_on_lerobot_data_set(replay_command, tmp_path):
    requests = []

    def record_request(request):
        requests.append(request)
        return move_sideways(request)

    dataset = write_dataset(tmp_path / "data", make_joint_state())
    with serve_function(record_request, {"preset": "lerobot", "fps": 10}) as url:
        _, summary = replay_command(dataset, "--policy-server", url, "--policy-latency", 0.1)
    assert {request["task"] for request in requests} == {"task 0", "task 1"}
    assert requests[0]["observation.images.front"].shape == (48, 64, 3)
    errors = summary["bags"][0]["error"]["position_mm"]
    assert 0 < errors["policy"] != errors["stand_still"]
