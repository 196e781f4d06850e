from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

from perception.cli.main import main
from perception.config.rig import load_rig
from perception.datasets.recording import Recording
from perception.ros_io.bags.reader import Bag
from perception.sim import collect
from support import sensor_data
from support.disk import limit_file_size, read_tree


@pytest.fixture
def simulator(monkeypatch):
    """Replaces the episodes with short ones. It lists their seeds, and can interrupt one."""
    state = SimpleNamespace(seeds=[], interrupted_seed=None)
    task = SimpleNamespace(instruction="lift", world=SimpleNamespace(now_ns=sensor_data.T0))

    def create_episode(setting, seed):
        def run_episode(write_message, *_, **__):
            write_message(sensor_data.make_color_image(sensor_data.T0))
            if seed == state.interrupted_seed:
                raise KeyboardInterrupt
            state.seeds.append(seed)
            return True

        return SimpleNamespace(rig=load_rig(), task=task, run=run_episode)

    monkeypatch.setenv("PERCEPTION_CORES", "1")
    monkeypatch.setattr(collect, "SimEpisode", create_episode)
    monkeypatch.setattr(collect, "ScriptedExpert", MagicMock())
    monkeypatch.setattr(
        collect.drivers,
        "make_camera_tf_message",
        lambda *_: sensor_data.make_calibration_messages()[0],
    )
    return state


def run_collect(output_directory, options=""):
    return main(f"collect --episodes 3 --out {output_directory} {options}".split())


def test_collect_resumes_after_interrupt_and_full_disk(simulator, tmp_path, capsys):
    simulator.interrupted_seed = 1
    assert run_collect(tmp_path) == 130
    before, simulator.interrupted_seed = read_tree(tmp_path), None
    assert [path.name for path in tmp_path.iterdir()] == ["place_000000"]
    for byte_count in (200, 5000):  # fails in the rig file, and in the storage file
        with limit_file_size(byte_count):
            assert run_collect(tmp_path) == 1
        assert f"{tmp_path}/.unfinished/place_000001: File too large" in capsys.readouterr().err
        assert read_tree(tmp_path) == before
    simulator.seeds.clear()
    assert run_collect(tmp_path) == 0
    assert "Wrote 3 of 3" in capsys.readouterr().out
    assert simulator.seeds == [1, 2]
    assert read_tree(tmp_path).items() > before.items()


@pytest.mark.parametrize(
    "option", ["--views unseen", "--cameras 2", "--wording seen", "--style teleop", "--rate 2"]
)
def test_collect_refuses_bags_with_other_settings(option, simulator, tmp_path, capsys):
    assert run_collect(tmp_path, "--seed 2 --episodes 1") == 0
    before = read_tree(tmp_path)
    assert run_collect(tmp_path, option) == 1
    assert "place_000002 exists already, with other settings" in capsys.readouterr().err
    assert read_tree(tmp_path) == before


def test_collect_refuses_bag_with_unknown_settings(simulator, tmp_path, capsys):
    sensor_data.write_bag(tmp_path / "place_000001", sensor_data.make_calibration_messages())
    assert run_collect(tmp_path) == 1
    assert "with unknown settings" in capsys.readouterr().err
    assert not simulator.seeds


@pytest.mark.parametrize(("byte_count", "is_kept"), [(1_500_000, True), (100_000, False)])
def test_record_reports_full_disk_and_keeps_readable_frames(
    byte_count, is_kept, tmp_path, monkeypatch
):
    module = pytest.importorskip("perception.nodes.tools.recorder")
    monkeypatch.setattr(module, "SensorSubscriber", MagicMock())
    monkeypatch.setattr(module, "Node", MagicMock())
    session = MagicMock()
    session.add_node().get_clock().now().nanoseconds = sensor_data.T0
    rig = load_rig().model_copy(
        update=dict(sensor_data.make_sensors_config()) | {"simulated": False}
    )
    recorder = module.EpisodeRecorder(session, rig, tmp_path, "lift", "")

    def record_episode(frame_count):
        recorder.start_episode()
        moments = (
            sensor_data.make_frame_messages(sensor_data.T0 + index * 33 * sensor_data.MS)
            for index in range(frame_count)
        )
        for message in (
            *sensor_data.make_calibration_messages(),
            *(x for moment in moments for x in moment),
        ):
            recorder._on_message(message)

    record_episode(2)
    recorder.finish_episode(keep=True)
    with limit_file_size(byte_count):
        record_episode(150)
        with pytest.raises(OSError, match=f"File too large: '{tmp_path}/episode_0002'"):
            recorder._raise_write_error()
        with pytest.raises(OSError, match="episode_0002"):
            recorder.finish_episode(keep=True)
    assert not Bag(tmp_path / "episode_0001").defects
    assert (tmp_path / "episode_0002").exists() == is_kept
    assert not is_kept or len(list(Recording(tmp_path / "episode_0002"))) > 50
