"""Unsupported ROS 2 distributions, middleware and drivers are reported at startup."""

import importlib.util
import os
import subprocess
import sys

import pytest

from perception.cli.commands import doctor
from perception.config.rig import load_rig
from perception.errors import PerceptionError
from perception.nodes.compatibility import check_compatibility
from perception.nodes.dds import PROFILE_VARIABLE, get_network_environment
from support.data import ROOT

PACKAGE = ROOT / "ros2_ws/src/perception"
OTHER_RMWS = ["rmw_zenoh_cpp", "rmw_cyclonedds_cpp", "rmw_connextdds", "rmw_not_fastrtps"]


@pytest.fixture(autouse=True)
def _isolate_environment(monkeypatch):
    excluded = ("ROS_DISTRO", "RMW_IMPLEMENTATION", PROFILE_VARIABLE)
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if k not in excluded})


@pytest.fixture
def run_doctor(monkeypatch, capsys):
    """Runs only the checks that need no engine and no live topics."""
    monkeypatch.setattr(doctor, "_check_engine", lambda *_: [])
    monkeypatch.setattr(doctor, "_check_live_rig", lambda *_: [])

    def get_report(rig_path=None):
        doctor.run_checks(rig_path, None, "auto", False)
        return capsys.readouterr().out

    return get_report


@pytest.mark.parametrize("rmw", OTHER_RMWS)
def test_host_network_rejects_other_rmw(rmw, run_doctor):
    os.environ["RMW_IMPLEMENTATION"] = rmw
    with pytest.raises(PerceptionError, match=f"{rmw}.*IMPLEMENTATION=rmw_fastrtps_cpp") as error:
        check_compatibility(load_rig())
    assert f"FAIL {error.value}" in run_doctor()


@pytest.mark.parametrize("rmw", ["", "rmw_fastrtps_cpp", "rmw_fastrtps_dynamic_cpp"])
def test_host_network_accepts_fast_dds(rmw):
    os.environ["RMW_IMPLEMENTATION"] = rmw
    assert get_network_environment("host")["ROS_AUTOMATIC_DISCOVERY_RANGE"] == "SYSTEM_DEFAULT"


@pytest.mark.parametrize("rmw", OTHER_RMWS)
def test_lan_network_keeps_discovery_settings_under_other_rmw(rmw):
    os.environ["RMW_IMPLEMENTATION"] = rmw
    assert list(get_network_environment("lan")) == [PROFILE_VARIABLE]


def test_session_rejects_rmw_loaded_as_fallback(monkeypatch):
    import rclpy

    from perception.nodes.session import open_ros_session

    monkeypatch.setattr(rclpy, "get_rmw_implementation_identifier", lambda: "rmw_zenoh_cpp")
    monkeypatch.delattr(rclpy, "init")
    with pytest.raises(PerceptionError, match="under rmw_zenoh_cpp"), open_ros_session(load_rig()):
        pass


@pytest.mark.parametrize("distribution", ["humble", "kilted", "lyrical", "rolling"])
def test_other_distribution_is_rejected(distribution, run_doctor):
    os.environ["ROS_DISTRO"] = distribution
    with pytest.raises(PerceptionError, match=f"{distribution} is unsupported.*Jazzy") as error:
        check_compatibility(load_rig())
    assert f"FAIL {error.value}" in run_doctor()


def test_colcon_setup_rejects_humble():
    result = subprocess.run(
        [sys.executable, "setup.py", "--version"],
        cwd=PACKAGE,
        env=os.environ | {"ROS_DISTRO": "humble"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1
    assert result.stderr.startswith("ROS 2 humble is unsupported")


def test_rclpy_without_experimental_is_rejected(tmp_path, monkeypatch):
    (tmp_path / "__init__.py").touch()
    spec = importlib.util.spec_from_file_location("rclpy", tmp_path / "__init__.py")
    monkeypatch.setitem(sys.modules, "rclpy", importlib.util.module_from_spec(spec))
    with pytest.raises(PerceptionError, match=r"Upgrade ROS 2 Jazzy to rclpy 7\.1\.4"):
        check_compatibility(load_rig())


def test_panda_rig_reports_unsupported_driver(caplog, run_doctor):
    os.environ["ROS_DISTRO"] = "jazzy"
    check_compatibility(load_rig(ROOT / "launch/rigs/realsense.yaml"))
    assert not caplog.messages
    check_compatibility(load_rig(path := ROOT / "launch/rigs/panda.yaml"))
    (message,) = caplog.messages
    assert "unsupported under franka_ros2" in message
    assert f"warn {message}" in run_doctor(path)


def test_startup_checks_import_only_standard_library():
    """Launch files run in the system's Python, which lacks the stack's dependencies."""
    code = "import perception.nodes.compatibility, perception.nodes.dds"
    subprocess.run([sys.executable, "-S", "-E", "-c", code], cwd=PACKAGE, check=True)
