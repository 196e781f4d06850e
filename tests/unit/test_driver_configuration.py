"""The settings that the launch files, controller files and manifests give to the drivers.

The wheels have no `launch`, so a mock records the actions that each launch file creates.
"""

import math
import re
import runpy
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock
from xml.etree import ElementTree

import pytest
import yaml

from perception.config.rig import load_rig
from perception.errors import PerceptionError
from perception.nodes.dds import get_network_environment
from perception.nodes.graph import get_required_modules
from support.data import ROOT

PACKAGE = ROOT / "ros2_ws/src/perception"
LAUNCH_MODULES = (
    "ament_index_python.packages",
    "launch",
    "launch.actions",
    "launch.substitutions",
    "launch_ros.actions",
)


@pytest.fixture
def launch(monkeypatch):
    mock = MagicMock()
    for module in LAUNCH_MODULES:
        monkeypatch.setitem(sys.modules, module, mock)
    return mock


def evaluate_launch_file(launch, name, **arguments):
    """Returns the launch arguments after the file's defaults and includes are applied."""

    def declare_argument(name, default_value=None, description=None):
        arguments.setdefault(name, default_value)

    def include_file(path, launch_arguments=()):
        arguments.update(launch_arguments)

    launch.DeclareLaunchArgument.side_effect = declare_argument
    launch.IncludeLaunchDescription.side_effect = include_file
    launch.LaunchConfiguration = lambda name: SimpleNamespace(perform=lambda _: arguments[name])
    context = SimpleNamespace(launch_configurations=arguments)
    launch.OpaqueFunction = lambda function: function(context)
    runpy.run_path(ROOT / f"launch/{name}.launch.py")["generate_launch_description"]()
    return arguments


def read_controllers(name):
    nodes = yaml.safe_load((ROOT / f"launch/controllers/{name}.yaml").read_text())["/**"]
    return {node: content["ros__parameters"] for node, content in nodes.items()}


def test_realsense_disables_unused_streams(launch):
    evaluate_launch_file(launch, "realsense", serial="0123", wrist_serial="4567")
    assert launch.Node.call_count == 2
    for call in launch.Node.call_args_list:
        (parameters,) = call.kwargs["parameters"]
        for stream in ("infra", "infra1", "infra2", "gyro", "accel", "motion"):
            assert parameters[f"enable_{stream}"] is False
        assert call.kwargs["additional_env"] == get_network_environment("host")


def test_zed_publishes_no_odometry_transform(launch):
    assert evaluate_launch_file(launch, "zed") == {
        "driver_package": "zed_wrapper",
        "driver_file": "zed_camera.launch.py",
        "publish_tf": "false",
    }


@pytest.mark.parametrize(("model", "expected"), [("femto", "system"), ("femto_bolt", "global")])
def test_orbbec_uses_host_time_and_registered_depth(launch, model, expected):
    arguments = evaluate_launch_file(launch, "orbbec", camera_model=model)
    assert arguments["driver_file"] == f"{model}.launch.py"
    assert (arguments["time_domain"], arguments["depth_registration"]) == (expected, "true")


def test_driver_gets_stack_environment(launch, tmp_path):
    (tmp_path / "launch").mkdir()
    (path := tmp_path / "launch/arm.launch.py").touch()
    launch.get_package_share_directory.return_value = tmp_path
    evaluate_launch_file(launch, "driver", driver_file=path.name, robot_type="fr3")
    variables = dict(call.args for call in launch.SetEnvironmentVariable.call_args_list)
    assert variables == get_network_environment("host")
    (include,) = launch.IncludeLaunchDescription.call_args_list
    assert include.args == (str(path),)
    assert ("robot_type", "fr3") in include.kwargs["launch_arguments"]
    with pytest.raises(RuntimeError, match=r"It has: arm\.launch\.py"):
        evaluate_launch_file(launch, "driver", driver_package="arm", driver_file="leg.launch.py")


@pytest.mark.parametrize("name", ["realsense", "driver"])
def test_driver_rejects_host_network_under_zenoh(launch, monkeypatch, name):
    monkeypatch.setenv("RMW_IMPLEMENTATION", "rmw_zenoh_cpp")
    with pytest.raises(PerceptionError, match="under rmw_zenoh_cpp"):
        evaluate_launch_file(launch, name)


@pytest.mark.parametrize(("name", "robot_type"), [("fr3", "fr3"), ("panda", "fer")])
def test_controller_file_has_required_settings(name, robot_type):
    controllers = read_controllers(name)
    manager, crisp = controllers["controller_manager"], controllers["cartesian_controller"]
    assert manager["overruns"] == {"manage": False, "print_warnings": False}
    gravity = "gravity_compensation_example_controller"
    assert manager[gravity]["type"].endswith("/GravityCompensationExampleController")
    assert controllers[gravity] == {"robot_type": robot_type}
    assert crisp["use_local_jacobian"] is True
    assert crisp["nullspace"]["damping"] >= 2 * math.sqrt(crisp["nullspace"]["stiffness"])


def test_fake_hardware_rig_matches_only_fake_controller():
    rig = load_rig(ROOT / "launch/rigs/fake_hardware.yaml")
    assert (rig.wrench, rig.gripper.type) == ("none", "none")
    assert not any(camera.verify_pose for camera in rig.cameras.values())
    name = rig.controller.topic.split("/")[-2]
    assert read_controllers("fake_hardware")[name]["command_interfaces"] == ["position"]
    assert name not in read_controllers("fr3")


def read_dependencies():
    return {x.text for x in ElementTree.parse(PACKAGE / "package.xml").iter("exec_depend")}


def test_package_manifest_lists_runtime_packages():
    source = "\n".join(path.read_text() for path in PACKAGE.glob("perception/nodes/**/*.py"))
    expected = set(re.findall(r'(?:from |import |")(\w+_(?:msgs|srvs))[./]', source))
    expected |= set(get_required_modules(load_rig(ROOT / "launch/rigs/realsense.yaml")))
    expected |= {"action_msgs", "geometry_msgs", "realsense2_camera", "rosgraph_msgs"}
    assert expected <= read_dependencies()


def test_dockerfile_provides_runtime_packages():
    in_ros_base = {"ament_index_python", "builtin_interfaces", "rclpy", "rmw_fastrtps_cpp"}
    in_ros_base |= {"launch", "launch_ros", "ros2launch", "std_srvs", "std_msgs", "tf2_msgs"}
    in_ros_base |= {"action_msgs", "diagnostic_msgs", "geometry_msgs", "lifecycle_msgs"}
    in_ros_base |= {"rcl_interfaces", "rosgraph_msgs", "sensor_msgs", "trajectory_msgs"}
    dockerfile = (ROOT / "docker/Dockerfile").read_text()
    for name in read_dependencies() - in_ros_base:
        assert f"ros-jazzy-{name.replace('_', '-')}" in dockerfile or f"=/opt/{name}/" in dockerfile
