import os
import shutil
from datetime import datetime, timedelta
from itertools import count
from types import SimpleNamespace

import pytest

from perception.config.rig import load_rig
from perception.errors import PerceptionError
from perception.nodes import incidents
from perception.nodes.shared_memory import remove_abandoned_files
from perception.ros_io.bags.reader import Bag
from perception.ros_io.messages import STRING, build_message, pack_message
from support.disk import limit_file_size, read_tree

MEGABYTE = 10**6


@pytest.fixture
def save_bag(tmp_path, monkeypatch):
    """Saves a bag of 1 MB, one second after the previous one."""
    times = (datetime(2030, 1, 1) + timedelta(seconds=second) for second in count())
    monkeypatch.setattr(incidents, "datetime", SimpleNamespace(now=lambda: next(times)))
    set_disk_capacity(monkeypatch, tmp_path, 10**12)
    rig, messages = load_rig(), [pack_message("/text", build_message(STRING, "x" * MEGABYTE), 1)]
    return lambda reason="a fault": incidents.save_incident(tmp_path, rig, reason, messages)


def set_disk_capacity(monkeypatch, directory, byte_count):
    def get_usage(path):
        return SimpleNamespace(free=byte_count - sum(map(len, read_tree(directory).values())))

    monkeypatch.setattr(shutil, "disk_usage", get_usage)


def test_quota_deletes_oldest_automatic_bags_only(save_bag, tmp_path, monkeypatch):
    monkeypatch.setattr(incidents, "QUOTA_BYTES", 2.5 * MEGABYTE)
    protected = [save_bag("asked to save"), save_bag().rename(tmp_path / "renamed"), save_bag()]
    (protected[-1] / "notes.txt").touch()
    protected.append(save_bag())
    (protected[-1] / "metadata.yaml").unlink()
    protected.append(tmp_path / "2001-01-01_00-00-00.000")
    protected[-1].touch()
    automatic = [save_bag() for _ in range(4)]
    protected.append(save_bag(incidents.REQUESTED))
    assert set(tmp_path.iterdir()) == {*protected, *automatic[-2:]}
    newest = Bag(automatic[-1])
    assert (newest.custom_data, newest.defects) == ({"reason": "a fault"}, set())


@pytest.mark.parametrize("capacity", [3.5 * MEGABYTE, 1000 * MEGABYTE])
def test_new_incident_replaces_oldest_at_low_disk(capacity, save_bag, tmp_path, monkeypatch):
    requested, _, newer = save_bag("asked to save"), save_bag(), save_bag()
    set_disk_capacity(monkeypatch, tmp_path, capacity)
    newest = save_bag()
    assert set(tmp_path.iterdir()) == {requested, newer, newest}


def test_first_incident_is_saved_at_low_disk(save_bag, tmp_path, monkeypatch):
    set_disk_capacity(monkeypatch, tmp_path, 2 * MEGABYTE)
    assert Bag(save_bag()).topics["/text"].message_count == 1


def test_failed_save_deletes_nothing(save_bag, tmp_path, monkeypatch):
    save_bag()
    before = read_tree(tmp_path)
    with limit_file_size(MEGABYTE // 2), pytest.raises(PerceptionError, match="File too large"):
        save_bag()
    set_disk_capacity(monkeypatch, tmp_path, 1.1 * MEGABYTE)
    with pytest.raises(PerceptionError, match=f"{tmp_path}: it needs 1.2 MB"):
        save_bag()
    assert read_tree(tmp_path) == before


def test_shared_memory_cleanup_removes_only_fast_dds_names(tmp_path):
    segment = "fastrtps_0123456789abcdef"
    abandoned = [segment, f"{segment}_el", "fastrtps_port7411", "fastrtps_port7411_sl"]
    endings = ["profile.xml", "portfolio", "port", "port7411.bak", "cafe", "myprofilebackups"]
    user_files = [f"fastrtps_{ending}" for ending in endings] + [f"{segment}0", "fastrtps_log_el"]
    for name in (*abandoned, "sem.fastrtps_port7411_mutex", *user_files):
        (tmp_path / name).touch()
    (tmp_path / "fastrtps_port1").symlink_to(user_files[0])
    os.mkfifo(tmp_path / "fastrtps_port2")
    remove_abandoned_files(tmp_path)
    expected = {*user_files, "fastrtps_port1", "fastrtps_port2"}
    assert {path.name for path in tmp_path.iterdir()} == expected
