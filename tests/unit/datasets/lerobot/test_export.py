import json
import shutil
from dataclasses import asdict, replace
from pathlib import Path

import av
import numpy as np
import pyarrow.parquet as pq
import pytest

from perception.cli.errors import format_error
from perception.cli.main import main
from perception.config.rig import ToolConfig, load_rig
from perception.datasets.episode_source import EndEffectorTrajectory, EpisodeLabels
from perception.datasets.factory import open_episodes
from perception.datasets.in_memory_source import InMemorySource
from perception.datasets.lerobot.export import ExportConfig, export_episodes
from perception.datasets.lerobot.statistics import RunningStatistics
from perception.errors import PerceptionError
from perception.geometry import make_pose
from perception.intrinsics import Intrinsics
from perception.types import SECOND, EndEffectorState, Frame, Observation
from support import sensor_data
from support.data import get_external_data_path
from support.disk import limit_file_size
from support.lerobot_data import JOINTS, POSES, WIDTHS, make_color, read_episode
from support.sensor_data import MS, POSE, T0

INTRINSICS = Intrinsics(64, 48, 60.0, 61.0, 31.0, 23.0, (0.1, 0, 0, 0), fisheye=True)
STAMPS_MS = (0, 103, 198, 400, 502, 600)  # 10 Hz with jitter, and one dropped frame


class CountingSource(InMemorySource):
    read_count, error = 0, None

    def open_reader(self):
        reader = super().open_reader()

        def read_labels():
            self.read_count += 1
            if self.error:
                raise self.error
            return reader.read_labels()

        return reader._replace(read_labels=read_labels)

    def read_tool_offset(self):
        return 0, 0, 0.05

    def read_workspace(self):
        return load_rig().workspace


def make_source(name="a", **label_fields):
    """One camera has integer depth and is fixed. The other has float depth and moves."""
    rng, observations = np.random.default_rng(0), []
    for row, stamp_ns in enumerate(T0 + MS * np.array(STAMPS_MS)):
        depth, color = rng.integers(0, 65536, (48, 64), "u2"), make_color(0, row)
        float_depth = np.where(depth > 9000, depth / 1e4, np.nan).astype("f4")
        frames = (
            Frame(depth, 0.001, INTRINSICS, POSE, color, int(stamp_ns), JOINTS[row]),
            Frame(float_depth, 1.0, INTRINSICS, POSES[row], 255 - color, int(stamp_ns) - 7),
        )
        hand = EndEffectorState(POSES[row], WIDTHS[row], -0.1 * row)
        observations.append(Observation(int(stamp_ns), frames, hand))
    measured = EndEffectorTrajectory(T0, np.array(STAMPS_MS) / 1000, POSES, WIDTHS)
    labels = EpisodeLabels(measured, instructions=(f"räum {name} auf",))
    return CountingSource(name, observations, replace(labels, **label_fields))


def read_table(directory, index=0):
    table = pq.read_table(directory / f"data/chunk-000/file-{index:03d}.parquet")
    return {key: np.array(values) for key, values in table.to_pydict().items()}


def list_files(directory):
    return sorted(str(x.relative_to(directory)) for x in directory.rglob("*") if x.is_file())


@pytest.mark.parametrize("spans", [None, (), ((0.15, 0.45),)])
def test_lossless_round_trip_is_exact(tmp_path, spans):
    commanded = EndEffectorTrajectory(T0, np.array([0, 0.6]), POSES[[1, 5]], np.array([0.08, 0]))
    fields = {"defects": ("truncated",), "warnings": ("dark",), "correction_spans": spans}
    source = make_source(commanded_trajectory=commanded, **fields)
    export_episodes([source], tmp_path, ExportConfig(crf=0))
    (episode,) = open_episodes([tmp_path])
    observations, labels = read_episode(episode)
    np.testing.assert_equal(list(map(asdict, observations)), list(map(asdict, source.observations)))
    np.testing.assert_equal(asdict(labels), asdict(source.labels))
    assert labels.correction_spans == spans
    assert (episode.name, episode.read_tool_offset()) == ("a", (0, 0, 0.05))
    assert episode.read_workspace() == source.read_workspace()
    assert episode.read_metadata().has_depth
    assert read_table(tmp_path)["intervention"].sum() == (3 if spans else 0)


def test_rows_are_evenly_spaced_and_indexed_across_episodes(tmp_path):
    export_episodes([make_source("a"), make_source("b", instructions=())], tmp_path)
    info, table = json.loads((tmp_path / "meta/info.json").read_text()), read_table(tmp_path, 1)
    assert (info["fps"], info["total_frames"], info["total_tasks"]) == (10, 14, 2)
    videos = {key for key, feature in info["features"].items() if feature["dtype"] == "video"}
    assert info["features"].keys() - videos == table.keys()
    np.testing.assert_allclose(table["timestamp"], np.arange(7) / 10, atol=1e-6)
    assert (table["index"].tolist(), set(table["task_index"])) == (list(range(7, 14)), {1})
    rows = [0, 1, 2, 2, 3, 4, 5]
    np.testing.assert_allclose(table["observation.state"][:, :3], POSES[rows, :3, 3], atol=1e-6)
    np.testing.assert_allclose(table["observation.joint_positions"], JOINTS[rows], atol=1e-6)
    with av.open(tmp_path / "videos/observation.images.camera_0/chunk-000/file-001.mp4") as video:
        frames = list(video.decode(video=0))
    np.testing.assert_allclose([frame.time for frame in frames], table["timestamp"], atol=1e-6)
    colors = [frame.to_ndarray(format="rgb24") for frame in frames]
    np.testing.assert_allclose(colors, [make_color(0, row) for row in rows], atol=5)
    statistics = json.loads((tmp_path / "meta/stats.json").read_text())
    np.testing.assert_allclose(statistics["action"]["std"], table["action"].std(0), atol=1e-7)
    mean = statistics["observation.images.camera_0"]["mean"]
    np.testing.assert_allclose(mean, np.mean(colors, (0, 1, 2))[:, None, None] / 255, atol=0.01)
    assert read_episode(open_episodes([tmp_path])[1])[1].instructions == ()


def test_action_is_target_for_next_row(tmp_path):
    times = np.arange(7) / 10
    poses = make_pose(np.c_[times, 0 * times, 0 * times])
    measured = EndEffectorTrajectory(T0, times, poses, np.repeat([0.08, 0.03], [3, 4]))
    commanded = replace(measured, poses=make_pose((0.2, 0, 0)) @ poses, widths=0.1 * times)
    sources = [
        make_source(name, measured_trajectory=measured, commanded_trajectory=trajectory)
        for name, trajectory in (("guided", None), ("commanded", commanded))
    ]
    export_episodes(sources, tmp_path)
    guided_actions, commanded_actions = (read_table(tmp_path, index)["action"] for index in (0, 1))
    for actions in (guided_actions, commanded_actions):
        np.testing.assert_allclose(actions[1:6, 0], times[1:6] + 0.1, atol=0.004)
    np.testing.assert_allclose(guided_actions[[0, -1], 9], [0.08, 0])
    np.testing.assert_allclose(commanded_actions[:, 9], 0.1 * times, atol=0.001)


def test_size_and_fps_resample_images_with_their_intrinsics(tmp_path):
    export_episodes([make_source()], tmp_path, ExportConfig(fps=5, size=(21, 16)))
    observations = read_episode(open_episodes([tmp_path])[0])[0]
    assert [(x.stamp_ns - T0) // MS for x in observations] == [0, 198, 400, 600]
    frame = observations[1].frames[0]
    np.testing.assert_allclose(frame.color, make_color(0, 2)[:16, :21], atol=5)
    assert np.isin(frame.depth, make_source().observations[2].frames[0].depth).all()
    corners = [np.array([-0.5, size - 0.5]) for size in (21, 16, 64, 48)]
    rays = frame.intrinsics.compute_rays(*corners[:2])
    np.testing.assert_allclose(rays, INTRINSICS.compute_rays(*corners[2:]), atol=1e-6)


def test_interrupted_export_leaves_no_data_set_and_resumes(tmp_path):
    sources = [make_source("a"), make_source("b")]
    sources[1].error = KeyboardInterrupt()
    with pytest.raises(KeyboardInterrupt):
        export_episodes(sources, tmp_path / "resumed")
    assert [path.name for path in (tmp_path / "resumed").iterdir()] == [".unfinished"]
    sources[1].error = None
    export_episodes(sources, tmp_path / "resumed")
    assert [source.read_count for source in sources] == [1, 2]
    export_episodes(sources, tmp_path / "direct")
    assert list_files(tmp_path / "resumed") == list_files(tmp_path / "direct")


def test_export_resumes_after_interruption_between_final_renames(tmp_path, monkeypatch):
    def rename_until_meta(path, target):
        if path.name == "meta":
            raise KeyboardInterrupt
        return path.replace(target)

    source = make_source()
    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", rename_until_meta)
        with pytest.raises(KeyboardInterrupt):
            export_episodes([source], tmp_path)
    assert (tmp_path / "data").exists()
    export_episodes([source], tmp_path)
    assert source.read_count == 1
    assert len(read_episode(open_episodes([tmp_path])[0])[0]) == len(STAMPS_MS)


def test_export_rejects_inconsistent_episodes(tmp_path):
    source = make_source()
    frames = [replace(x, color=x.color[:24]) for x in source.observations[0].frames]
    cases = {
        "several instructions": make_source("b", instructions=("lift", "wave")),
        "Time jumps": InMemorySource("c", source.observations * 2, source.labels),
        "give --size": InMemorySource(
            "d", [*source.observations[:2], replace(source.observations[2], frames=frames)], None
        ),
    }
    for expected, bad_source in cases.items():
        with pytest.raises(PerceptionError, match=expected):
            export_episodes([bad_source], tmp_path)
        assert not any(tmp_path.iterdir())


def test_rig_replaces_exported_tool_offset(tmp_path):
    export_episodes([make_source()], tmp_path)
    rig = load_rig().model_copy(update={"tool": ToolConfig(offset=(0, 0, 0.15))})
    observations, labels = read_episode(open_episodes([tmp_path], rig)[0])
    for poses in ([x.hand.pose for x in observations], labels.measured_trajectory.poses):
        np.testing.assert_allclose(poses, POSES @ make_pose((0, 0, 0.1)), atol=1e-9)


def test_edited_export_is_reported_and_readable_without_sidecar(tmp_path):
    export_episodes([make_source()], tmp_path)
    table = pq.read_table(path := tmp_path / "data/chunk-000/file-000.parquet")
    index = table.column_names.index("observation.state")
    pq.write_table(table.set_column(index, "observation.state", table["action"]), path)
    with pytest.raises(PerceptionError, match="edited after its export"):
        open_episodes([tmp_path])[0].open_reader()
    pq.write_table(table, path)
    shutil.rmtree(tmp_path / "perception")
    (episode,) = open_episodes([tmp_path])
    assert not episode.read_metadata().is_calibrated
    last = read_episode(episode)[0][-1]
    np.testing.assert_allclose(last.hand.pose, POSES[-1], atol=1e-5)
    assert last.hand.width == pytest.approx(WIDTHS[-1])


def test_corrupted_depth_is_reported(tmp_path):
    export_episodes([make_source()], tmp_path)
    content = bytearray((path := next(tmp_path.rglob("observations.parquet"))).read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(PerceptionError, match=r"Cannot read .*observations\.parquet"):
        read_episode(open_episodes([tmp_path])[0])


def test_export_command_never_replaces_files(tmp_path, capsys):
    stamps = range(T0, T0 + SECOND // 2, SECOND // 30)
    frames = [x for stamp in stamps for x in sensor_data.make_frame_messages(stamp)]
    bag = sensor_data.write_bag(
        tmp_path / "bag", [*sensor_data.make_calibration_messages(), *frames]
    )
    command = f"export {bag} --format lerobot --instruction wave --out {tmp_path}/out".split()
    assert main(command) == 0
    files = list_files(tmp_path / "out")
    assert json.loads((tmp_path / "out/meta/info.json").read_text())["fps"] == 30
    assert read_episode(open_episodes([tmp_path / "out"])[0])[1].instructions == ("wave",)
    assert main(command) == 1
    assert "is not empty" in capsys.readouterr().err
    assert list_files(tmp_path / "out") == files


def test_real_camera_survives_default_export(tmp_path):
    bags = open_episodes([get_external_data_path("shelf_bag")])
    export_episodes(bags, tmp_path)
    original, restored = (read_episode(x)[0] for x in (bags[0], open_episodes([tmp_path])[0]))
    for expected, observation in zip(original, restored, strict=True):
        (expected_frame,), (frame,) = expected.frames, observation.frames
        assert np.abs(frame.color - expected_frame.color.astype(int)).mean() < 4
        np.testing.assert_equal(vars(frame) | {"color": 0}, vars(expected_frame) | {"color": 0})


def test_running_statistics_match_numpy_beyond_sample_size():
    values = 1e6 + np.sort(np.random.default_rng(0).normal(size=(120_000, 2)), axis=0)
    statistics = RunningStatistics()
    for part in np.split(values, 6):
        statistics.add_frames(part)
    summary = statistics.compute_summary()
    for name in ("min", "max", "mean", "std"):
        np.testing.assert_allclose(summary[name], getattr(np, name)(values, 0), rtol=1e-9)
    np.testing.assert_allclose(summary["q10"], np.quantile(values, 0.1, 0), rtol=0, atol=0.03)


@pytest.mark.parametrize("has_depth", [True, False], ids=["sidecar", "video"])
def test_full_disk_is_reported_and_leaves_nothing(tmp_path, has_depth):
    source, noise = make_source(), np.random.default_rng(0).integers(0, 256, (48, 64, 3), "u1")
    changes = {} if has_depth else {"depth": None, "color": noise}
    observations = [
        replace(x, frames=(replace(x.frames[0], **changes),)) for x in source.observations
    ]
    episodes = [InMemorySource("a", observations, source.labels)]
    with limit_file_size(8000), pytest.raises(OSError, match="File too large") as error:
        export_episodes(episodes, tmp_path)
    assert "Free some space" in format_error(error.value)
    assert not any(tmp_path.iterdir())
