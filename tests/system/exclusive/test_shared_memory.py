"""The stack's clean-up. These tests list /dev/shm, so no other stack may be running."""

import os
import signal
import subprocess
import time

import numpy as np
import psutil
import pytest

from perception.config.rig import load_rig
from perception.nodes.dds import get_dds_environment
from perception.ros_io.messages import BOOL
from perception.ros_io.point_clouds import POINT_CLOUD
from support.live import (
    WAIT_TIMEOUT,
    list_dds_files,
    open_probe,
    run_cli,
    write_rig_file,
)


@pytest.mark.parametrize("split", [[], ["--split"]], ids=["shared", "split"])
def test_stack_completes_task_and_cleans_up_on_sigint(tmp_path, split):
    rig, files = write_rig_file(tmp_path), list_dds_files()
    with run_cli("up", "--rig", rig, *split, stderr=subprocess.PIPE) as up:
        with open_probe(rig) as probe:
            successes = probe.collect_messages("simulator/success", BOOL)
            probe.wait_until(
                lambda: probe.has_status("franka", "enabled") and successes, WAIT_TIMEOUT
            )
            probe.wait_until(lambda: successes[-1].data)
            clouds = probe.collect_messages("perception/tokens", POINT_CLOUD)
            probe.wait_until(lambda: clouds)
            assert {"camera", "encoder", "tokens", "policy", "franka"} <= probe.statuses.keys()
            assert "p99_ms" in [pair.key for pair in probe.statuses["encoder"].values]
        assert [field.name for field in clouds[0].fields] == [
            "x",
            "y",
            "z",
            "view",
            "grid",
            "features",
        ]
        heights = clouds[0].data.view(np.float32).reshape(clouds[0].width, -1)[:, 2]
        assert abs(np.nanmedian(heights)) < 0.002  # mostly the table

        children = psutil.Process(up.pid).children()
        assert len(children) == (7 if split else 4)
        os.killpg(up.pid, signal.SIGINT)
        errors = up.communicate(timeout=30)[1]
    assert up.returncode == 0
    assert "Traceback" not in errors
    assert not any(child.is_running() for child in children)
    assert list_dds_files() <= files


def test_up_removes_shared_memory_of_killed_process(tmp_path):
    rig, files = write_rig_file(tmp_path, simulated=False, network="lan"), list_dds_files()
    arguments = "up", "--rig", rig, "--machine", "robot"
    with run_cli(*arguments, env=os.environ | get_dds_environment(load_rig())) as up:
        while list_dds_files() <= files:
            assert up.poll() is None
            time.sleep(0.1)
        time.sleep(0.5)
        psutil.Process(up.pid).children()[0].kill()
        assert up.wait(20) == 1
    assert list_dds_files() <= files
