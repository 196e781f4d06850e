"""One-line messages for errors that the user can fix."""

from perception.errors import PerceptionError
from perception.utils.files import DISK_FULL_ERRNOS

USER_ERRORS = (PerceptionError, ModuleNotFoundError, OSError)

_SIM_HINT = 'Install the simulator from the checkout: pip install ".[sim]"'
_ROS_HINT = 'Source ROS 2 Jazzy, or install its wheels from the checkout: pip install ".[ros]"'
_INSTALL_HINTS = {
    "mujoco": _SIM_HINT,
    "franky_sim": _SIM_HINT,
    "rclpy": _ROS_HINT,
    "rerun": 'Install it from the checkout: pip install ".[rerun]"',
    "ray": 'Install it from the checkout, on every node: pip install ".[ray]"',
    "tensorrt": 'Install it from the checkout: pip install ".[tensorrt]"',
    "franka_msgs": "Source the workspace with franka_ros2, or set `gripper: {type: none}`.",
    "tf2_msgs": "The ROS 2 wheels have no TF. Source ROS 2, or write each camera's `pose`.",
}


def get_install_hint(module: str) -> str:
    is_ros_interface = module.endswith(("_msgs", "_srvs"))
    default = _ROS_HINT if is_ros_interface else "Run `pip install .` in the checkout."
    return _INSTALL_HINTS.get(module, default)


def format_error(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError):
        module = (error.name or "").split(".")[0]
        return f"{module} is not installed. {get_install_hint(module)}"
    if isinstance(error, OSError) and error.filename:
        hint = " Free some space, then run the same command again."
        return f"{error.filename}: {error.strerror}.{hint * (error.errno in DISK_FULL_ERRNOS)}"
    return str(error)
