"""`make test-gazebo` installs the dependencies of these tests."""

import json
import os
import re
import subprocess
import sys

import pytest

from perception.errors import PerceptionError
from perception.sim.episode import EpisodeConfig, SimEpisode
from perception.sim.gazebo.sdf import write_world
from perception.sim.gazebo.world import find_gazebo, make_gazebo_environment
from support import namespaces
from support.data import ROOT


def isolate_command(*command):
    """Use a network namespace if available. Gazebo's settings also restrict it to loopback."""
    return (
        namespaces.build_isolated_command(*command)
        if namespaces.has_namespaces()
        else list(command)
    )


def test_policy_trained_in_mujoco_succeeds_in_gazebo(tmp_path):
    try:
        find_gazebo()
    except PerceptionError as error:
        pytest.skip(str(error))
    argv = "demo", "--rig", ROOT / "launch/rigs/gazebo.yaml", "--episodes", "1", "--out", tmp_path
    subprocess.run(isolate_command(sys.executable, "-m", "perception", *argv), check=True)
    assert json.loads((tmp_path / "summary.json").read_text())["successes"] == 1


def test_sdf_world_loads_in_harmonic(tmp_path):
    if not (bin_directory := ROOT / "build/harmonic/bin").is_dir():
        pytest.skip("Gazebo Harmonic is not in build/harmonic")
    world = SimEpisode(EpisodeConfig("place"), 7000).task.world
    path = write_world(world.model, world.data, ["front"], tmp_path)
    world.close()
    argv = "sim", "-s", "-r", "-v", "4", "--headless-rendering", "--iterations", "200", path
    environment = make_gazebo_environment(bin_directory) | {"GZ_PARTITION": f"test{os.getpid()}"}
    result = subprocess.run(
        isolate_command(bin_directory / "gz", *argv),
        env=environment,
        capture_output=True,
        text=True,
    )
    log = re.sub(r"\x1b\[[\d;]*m", "", result.stdout + result.stderr)  # strip ANSI colour codes
    assert (result.returncode, "[Err]" in log) == (0, False), log
    assert "Server v8." in log
    assert all(f"systems::{name}]" in log for name in ("Physics", "Sensors", "JointController"))
