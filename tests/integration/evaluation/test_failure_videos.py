import json

import cv2
import numpy as np
import pytest

from perception.cli.main import main
from perception.evaluation import closed_loop, episode_video
from perception.evaluation.episode_video import EpisodeRecorder
from perception.policies.hold import Hold, HoldReason
from perception.types import SECOND, Frame, Observation
from support.disk import read_tree


def add_frames(recorder, frame_count):
    """The first camera is red, and the second black."""
    colors = np.full((48, 320, 3), (255, 0, 0), np.uint8), np.zeros((48, 320, 3), np.uint8)
    frames = tuple(Frame(None, 1, None, None, color, 0) for color in colors)
    for index in range(frame_count):
        recorder.add_frame(Observation(index * SECOND // 10, frames, None), Hold(HoldReason.STUCK))


def run_evaluation(output_directory, *options):
    return main(["eval", "--wording", "fixed", "--out", str(output_directory), *options])


def read_summary(output_directory):
    return json.loads((output_directory / "summary.json").read_text())


@pytest.fixture
def recorded_seeds(monkeypatch):
    """Replaces the simulator: seed 1 is refused, other odd seeds fail, and even ones succeed."""
    seeds = []

    def run_episode(config, seed, recorder):
        if seed == 1:
            return "refused: unknown task"
        if recorder:
            seeds.append(seed)
            add_frames(recorder, 3)
        return "out of time" if seed % 2 else None

    monkeypatch.setenv("PERCEPTION_CORES", "1")
    monkeypatch.setattr(closed_loop, "run_episode", run_episode)
    return seeds


def test_eval_saves_videos_of_first_ten_failures(recorded_seeds, tmp_path):
    assert run_evaluation(tmp_path, "--seed", "0", "--episodes", "30") == 0
    summary, expected = read_summary(tmp_path), [f"failure_{x}.mp4" for x in range(3, 23, 2)]
    assert summary["failed_seeds"] == list(range(1, 30, 2))
    assert summary["videos"] == expected
    assert set(read_tree(tmp_path)) == {"summary.json", *expected}
    assert max(recorded_seeds) == 21


@pytest.mark.usefixtures("recorded_seeds")
def test_eval_replaces_only_its_own_videos(tmp_path, capsys):
    assert run_evaluation(tmp_path, "--seed", "3", "--episodes", "3") == 0
    (tmp_path / "failure_3.mp4").rename(tmp_path / "kept.mp4")
    assert run_evaluation(tmp_path, "--seed", "7", "--episodes", "1") == 0
    assert set(read_tree(tmp_path)) == {"summary.json", "failure_7.mp4", "kept.mp4"}

    (tmp_path / "kept.mp4").rename(tmp_path / "failure_3.mp4")
    contents = read_tree(tmp_path)
    assert run_evaluation(tmp_path, "--seed", "3", "--episodes", "1") == 1
    assert "failure_3.mp4 is not from an earlier `perception eval`" in capsys.readouterr().err
    assert read_tree(tmp_path) == contents


def test_recorder_keeps_newest_frames_of_first_camera_between_captions(monkeypatch, tmp_path):
    monkeypatch.setattr(episode_video, "_MAX_FRAME_COUNT", 5)
    add_frames(recorder := EpisodeRecorder(), 20)
    (tmp_path / "video.mp4").write_bytes(recorder.encode_video("open the door: out of time"))
    video = cv2.VideoCapture(str(tmp_path / "video.mp4"))
    assert (video.get(cv2.CAP_PROP_FRAME_COUNT), video.get(cv2.CAP_PROP_FPS)) == (5, 10)
    _, image = video.read()
    assert image[len(image) // 2, 160] == pytest.approx([0, 0, 255], abs=12)
    assert min(image[:20, :, 1].max(), image[-20:, :, 1].max()) > 150  # white text


def test_eval_records_simulated_episode(stack, monkeypatch, tmp_path):
    monkeypatch.setattr(closed_loop, "_load_pipeline", lambda *_: stack)
    assert run_evaluation(tmp_path, "--blank", "--seed", "300000", "--episodes", "1") == 0
    (name,) = read_summary(tmp_path)["videos"]
    video = cv2.VideoCapture(str(tmp_path / name))
    assert video.get(cv2.CAP_PROP_FRAME_COUNT) == pytest.approx(31, abs=2)  # the latch takes 3 s
    assert video.read()[1].mean() > 30  # the scene, although the policy's input is black
