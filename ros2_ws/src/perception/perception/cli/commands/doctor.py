"""`perception doctor`: diagnose this machine or rig, and suggest fixes."""

import os
import shutil
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path

from perception.cli.arguments import add_model_arguments, add_rig_argument
from perception.cli.errors import USER_ERRORS, format_error, get_install_hint
from perception.utils.findings import Finding

_REQUIRED_PACKAGES = (
    "torch",
    "openvino",
    "onnxscript",
    "cv2",
    "scipy",
    "rosbags",
    "mcap",
    "ruckig",
    "tokenizers",
)
_MIN_SHARED_MEMORY = 512 * 2**20  # bytes: a 64 MiB segment for each of eight processes


def add_arguments(parser: ArgumentParser) -> None:
    add_rig_argument(parser, "also check this rig's live topics")
    add_model_arguments(parser)
    help_text = "check parity, CUDA stream races and latency on the GPU"
    parser.add_argument("--gpu", action="store_true", help=help_text)


def run(arguments: Namespace) -> int:
    return 0 if run_checks(arguments.rig, arguments.model, arguments.engine, arguments.gpu) else 1


def run_checks(rig: Path | None, model: Path | None, engine: str, gpu: bool) -> bool:
    """Print each check's results, and return whether none failed."""
    checks: dict[str, Callable[[], Iterable[Finding]]] = {
        "Python": _check_python,
        "Engine": partial(_check_engine, rig, model, engine, gpu),
        "ROS 2": partial(_check_ros, rig),
        "DDS": partial(_check_dds, rig),
    }
    if rig:
        checks["Rig"] = partial(_check_live_rig, rig)
    is_healthy = True
    for title, check in checks.items():
        print(title, flush=True)
        for level, text in _run_check(check):
            print(f"  {level:<5}{text}", flush=True)
            is_healthy &= level != "FAIL"
    return is_healthy


def _run_check(check: Callable[[], Iterable[Finding]]) -> Iterator[Finding]:
    try:
        yield from check()
    except USER_ERRORS as error:
        yield Finding("FAIL", format_error(error))


def _check_python() -> Iterator[Finding]:
    yield Finding("ok", f"Python {sys.version.split()[0]} at {sys.executable}")
    missing = [name for name in _REQUIRED_PACKAGES if not find_spec(name)]
    for name in missing:
        yield Finding("FAIL", f"{name} is not installed. {get_install_hint(name)}")
    if not missing:
        yield Finding("ok", "The required packages are installed.")
    if find_spec("mujoco"):
        yield Finding("ok", "mujoco is installed, for the simulator.")
    else:
        yield Finding("warn", f"mujoco is needed for the simulator. {get_install_hint('mujoco')}")
    if "/opt/ros" in os.environ.get("AMENT_PREFIX_PATH", "") and any(
        distributions(name="ros-rclpy")
    ):
        yield Finding(
            "FAIL",
            "The ROS 2 wheels conflict with the sourced ROS 2. Run `make ros`.",
        )


def _check_engine(
    rig: Path | None, model: Path | None, engine: str, gpu: bool
) -> Iterator[Finding]:
    from perception.config.rig import load_rig
    from perception.engines.runtime import choose_runtime
    from perception.evaluation.device_check import check_device
    from perception.policies.factory import load_model

    runtime = choose_runtime("tensorrt" if gpu and engine == "auto" else engine)
    if runtime.device.type == "cpu" and shutil.which("nvidia-smi") and engine == "auto":
        yield Finding("warn", "PyTorch cannot use this NVIDIA GPU. Install a CUDA build of it.")
    camera_count = len(load_rig(rig).cameras)
    # Detecting a race needs the CUDA streams of at least two cameras.
    yield from check_device(
        load_model(model), runtime, max(camera_count, 2) if gpu else camera_count
    )


def _check_ros(rig: Path | None) -> Iterator[Finding]:
    from perception.config.rig import load_rig
    from perception.nodes.compatibility import check_ros_installation, get_driver_warning

    if not find_spec("rclpy"):
        yield Finding("warn", f"rclpy is needed for live runs. {get_install_hint('rclpy')}")
        return
    check_ros_installation()
    yield Finding("ok", "The stack runs on Jazzy. Drivers on another distribution are unsupported.")
    if warning := get_driver_warning(load_rig(rig)):
        yield Finding("warn", warning)


def _check_dds(rig: Path | None) -> Iterator[Finding]:
    from perception.config.rig import load_rig
    from perception.nodes.dds import (
        FAST_DDS_RMWS,
        PROFILE_VARIABLE,
        get_configured_rmw,
        get_dds_environment,
    )

    profile = Path(get_dds_environment(load_rig(rig))[PROFILE_VARIABLE])
    if (rmw := get_configured_rmw()) not in FAST_DDS_RMWS:
        hint = "Give every driver the same RMW and discovery settings, or use Fast DDS."
        yield Finding("warn", f"{rmw} is untested, and ignores the Fast DDS profile. {hint}")
    elif not (profile.is_file() and b"segment_size" in profile.read_bytes()):
        hint = "Unset FASTRTPS_DEFAULT_PROFILES_FILE, or copy the SHM transport of launch/dds."
        yield Finding("FAIL", f"{profile} sets no shared-memory segment_size. {hint}")
    else:
        yield Finding("ok", f"The stack uses {profile}. Camera drivers need it too.")
    free_bytes = shutil.disk_usage("/dev/shm").free
    if free_bytes < _MIN_SHARED_MEMORY:
        hint = "Run `fastdds shm clean`; in Docker, use --shm-size=1g."
        yield Finding("FAIL", f"/dev/shm has {free_bytes >> 20} MiB free, and needs 512. {hint}")
    else:
        yield Finding("ok", f"/dev/shm has {free_bytes >> 20} MiB free.")


def _check_live_rig(path: Path) -> Iterator[Finding]:
    from perception.config.rig import load_rig
    from perception.nodes.graph import get_required_modules
    from perception.nodes.tools.rig_check import check_rig

    rig = load_rig(path)
    for name in get_required_modules(rig):
        if not find_spec(name):
            yield Finding("FAIL", f"{name} is not installed. {get_install_hint(name)}")
    yield from check_rig(rig)
