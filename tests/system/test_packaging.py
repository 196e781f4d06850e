"""The wheel and the colcon install, each used from outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import cv2

from support.data import ROOT


def run_command(*command, **options):
    return subprocess.run(
        list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True, **options
    ).stdout


def make_environment(site_directory):
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(site_directory), *sys.path[1:]])}


def test_wheel_runs_demo(tmp_path):
    run_command(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site_directory := tmp_path / "site")
    options = {"cwd": tmp_path, "env": make_environment(site_directory)}
    models_path = run_command(
        sys.executable,
        "-c",
        "from perception.utils.files import get_resource_path as get; print(get('models'))",
        **options,
    )
    assert models_path.strip() == str(site_directory / "perception/models")

    stdout = run_command(sys.executable, "-m", "perception", "demo", "--episodes", 1, **options)
    summary = json.loads((tmp_path / "out/demo/summary.json").read_text())
    assert summary["successes"] == 1
    assert all(stage in stdout for stage in ("camera", "encoder", "tokens", "policy", "franka"))
    assert cv2.VideoCapture(str(tmp_path / "out/demo/demo.mp4")).get(cv2.CAP_PROP_FRAME_COUNT) > 20


def test_colcon_installs_command_launch_files_and_model(tmp_path):
    for name in ("ros2_ws/src", "launch", "models"):
        shutil.copytree(ROOT / name, tmp_path / "checkout" / name, symlinks=True)
    install = tmp_path / "install"
    run_command(
        sys.executable,
        "-m",
        "colcon",
        "build",
        "--install-base",
        install,
        cwd=tmp_path / "checkout/ros2_ws",
    )
    shutil.rmtree(tmp_path / "checkout")

    prefix = install / "perception"
    assert (prefix / "share/ament_index/resource_index/packages/perception").exists()
    assert (prefix / "share/perception/launch/bringup.launch.py").exists()
    site_directory = next(prefix.glob("lib/python*/site-packages"))
    assert (site_directory / "perception/evaluation/report.html").exists()
    script = prefix / "lib/perception/perception"
    assert script.read_text().startswith(f"#!{sys.executable}")
    assert list(
        json.loads(run_command(script, "up", "--describe", env=make_environment(site_directory)))
    ) == [
        "stack",
        "franka",
        "blackbox",
        "simulator",
    ]
    assert str(prefix / "share/perception/launch/dds/host.xml") in run_command(
        script, "doctor", env=make_environment(site_directory)
    )
