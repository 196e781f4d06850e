"""Nodes started as a lab's launch file starts them, and their ROS parameter services."""

import shlex
import signal
import subprocess
import sys
from ast import literal_eval
from itertools import combinations

import pytest
import yaml
from rcl_interfaces.srv import DescribeParameters, GetParameters, ListParameters, SetParameters
from rclpy.parameter import Parameter, parameter_value_to_python

from perception.cli.main import main
from perception.nodes.ros_arguments import RosArguments
from support.data import ROOT
from support.live import open_probe, run_cli, write_rig_file


def test_renamed_nodes_serve_read_only_parameters(tmp_path):
    rig = write_rig_file(tmp_path)
    values = {"rig": str(rig), "mode": "external", "instruction": 42, "goal": []}
    (file := tmp_path / "lab.yaml").write_text(yaml.dump({"/**": {"ros__parameters": values}}))
    arguments = f"node franka simulator --ros-args --params-file {file} -p seed:=7 -r __node:=lab"
    with run_cli(*arguments.split(), "-r", "enabled:=armed") as process, open_probe(rig) as probe:
        probe.session.checks.append(lambda: process.poll() is None or pytest.fail("node exited"))

        def call_service(node, service_type, name, **fields):
            client = probe.node.create_client(service_type, f"{node}/{name}_parameters")
            return probe.session.call_service(client, service_type.Request(**fields), 60)

        def dump_parameters(node):
            names = call_service(node, ListParameters, "list").result.names
            descriptors = call_service(node, DescribeParameters, "describe", names=names)
            assert all(x.read_only and x.description for x in descriptors.descriptors)
            values = call_service(node, GetParameters, "get", names=names).values
            dump = dict(zip(names, map(parameter_value_to_python, values), strict=True))
            dump.pop("start_type_description_service")
            return dump

        probe.wait_until(lambda: probe.has_status("lab_simulator", "seed 7"))
        heartbeats = probe.collect_messages("perception/armed", "std_msgs/msg/Bool")
        probe.wait_until(lambda: heartbeats)
        changes = [Parameter("rig", value="other.yaml"), Parameter("use_sim_time", value=False)]
        messages = [change.to_parameter_msg() for change in changes]
        results = call_service("lab_franka", SetParameters, "set", parameters=messages).results
        assert [(x.successful, "read-only" in x.reason) for x in results] == [(False, True)] * 2
        common = {"rig": str(rig), "use_sim_time": True}
        assert dump_parameters("lab_franka") == common
        defaults = {"model": "", "policy_server": "", "task": ""}
        expected = values | common | defaults | {"instruction": "42", "seed": 7}
        assert dump_parameters("lab_simulator") == expected
    assert process.returncode == 0


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        ("stack --ros-args -p rig:={real_rig}", "A real rig needs a model"),
        ("camera --ros-args -p rig:={real_rig}", "A real rig needs a model"),
        ("simulator --ros-args -p rig:={real_rig}", "only on a rig with `simulated: true`"),
        ("stack --ros-args -p goal:=[goal]", "Set the mode to planner"),
        ("planner", "needs `mode` planner"),
        ("camera tokens", "must be consecutive"),
        ("player", "needs a `bag`"),
        ("franka --ros-args --params-file {real_rig}.missing", "No such file"),
    ],
)
def test_node_validates_options_without_bringup(arguments, expected_error, tmp_path, capsys):
    real_rig = write_rig_file(tmp_path, simulated=False)
    assert main(["node", *shlex.split(arguments.format(real_rig=real_rig))]) == 1
    assert expected_error in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        ("-r /{namespace}/gripper/width:=/{namespace}_real/width", "must stay under"),
        ("--no-such-flag", "--no-such-flag"),
    ],
)
def test_supervisor_rejects_invalid_ros_arguments(arguments, expected_error, tmp_path):
    rig = write_rig_file(tmp_path)
    arguments = "--ros-args", *arguments.format(namespace=rig.stem).split()
    with run_cli("node", "franka", "--rig", rig, *arguments, stderr=subprocess.PIPE) as process:
        errors = process.communicate(timeout=120)[1]
    assert process.returncode == 1
    assert expected_error in errors
    assert "Traceback" not in errors


PRINT_RCLPY_OVERRIDES = """
from rclpy.node import Node
from perception.config.rig import load_rig
from perception.nodes.session import open_ros_session

with open_ros_session(load_rig()) as session:
    node = Node(
        "franka", namespace="/sim/perception", automatically_declare_parameters_from_overrides=True
    )
    parameters = session.add_node(node).get_parameters_by_prefix("")
    print({name: x.value for name, x in parameters.items()})
"""


def test_override_precedence_matches_rclpy(tmp_path):
    patterns = [
        "/sim/perception/franka",
        "/**",
        "/*/perception/*",
        "/*/franka",
        "franka",
        "/sim/**",
    ]
    # Each pair of patterns sets one parameter, so the values show every pair's precedence.
    pairs = list(combinations(range(len(patterns)), 2))
    sections = {
        pattern: {"ros__parameters": {f"p{i}{j}": f"v{index}" for i, j in pairs if index in (i, j)}}
        for index, pattern in enumerate(patterns)
    }
    (file := tmp_path / "lab.yaml").write_text(yaml.dump(sections, sort_keys=False))
    argv = f"--ros-args --params-file {file} -p p01:=a -p p15:=b -p franka:p34:=c".split()
    output = subprocess.check_output(
        [sys.executable, "-c", PRINT_RCLPY_OVERRIDES, *argv], text=True
    )
    expected = {name: x for name, x in literal_eval(output).items() if isinstance(x, str)}
    arguments = RosArguments(argv)
    assert (
        arguments.merge_overrides(arguments.find_patterns("/sim/perception", {"franka"}))
        == expected
    )


INTERRUPT_DURING_IMPORT = """
import os, sys
from perception.cli.main import main

def on_event(event, arguments):
    if event == "import" and arguments[0] == "numpy":
        os.kill(os.getpid(), int(sys.argv[1]))

sys.addaudithook(on_event)
sys.exit(main(["node", "blackbox"]))
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_node_exits_with_zero_on_signal_during_import(number):
    command = [sys.executable, "-P", "-c", INTERRUPT_DURING_IMPORT, str(int(number))]
    result = subprocess.run(command, capture_output=True, cwd=ROOT, timeout=120)
    assert (result.returncode, result.stderr) == (0, b"")
