import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.data import ROOT
from support.live import write_rig_file
from support.namespaces import build_isolated_command, get_clean_environment, run_isolated_script


def count_outbound_packets(*arguments):
    if not Path("/dev/net/tun").exists():
        pytest.skip("there is no /dev/net/tun")
    return int(
        run_isolated_script("packet_counter.py", sys.executable, "-m", "perception", *arguments)
    )


def test_stack_sends_outbound_packets_only_with_lan_network(tmp_path):
    assert count_outbound_packets("up", "--rig", write_rig_file(tmp_path)) == 0
    lan = write_rig_file(tmp_path, simulated=False, network="lan")
    assert count_outbound_packets("node", "franka", "--rig", lan) > 0


PRINT_BOUND_ADDRESSES = """
import psutil
from rclpy.node import Node
from perception.nodes.session import open_ros_session
from perception.config.rig import load_rig

with open_ros_session(load_rig()) as session:
    session.add_node(Node("probe"))
    print(*{socket.laddr.ip for socket in psutil.Process().net_connections()})
"""


def test_host_network_binds_only_loopback_despite_user_settings(tmp_path):
    shutil.copyfile(ROOT / "launch/dds/lan.xml", tmp_path / "DEFAULT_FASTRTPS_PROFILES.xml")
    settings = {"ROS_LOCALHOST_ONLY": "1", "SKIP_DEFAULT_XML_FILE": "0"}
    command = build_isolated_command(sys.executable, "-c", PRINT_BOUND_ADDRESSES)
    output = subprocess.check_output(command, env=get_clean_environment() | settings, cwd=tmp_path)
    assert output.split() == [b"127.0.0.1"]
