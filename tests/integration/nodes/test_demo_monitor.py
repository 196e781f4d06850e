from types import SimpleNamespace

import pytest

from perception.ros_io.messages import INSTRUCTION_TOPIC, STRING, build_message, pack_message


def test_episode_monitor_ignores_undecodable_instruction():
    pytest.importorskip("rclpy")
    from perception.nodes.tools.demo import _EpisodeMonitor

    monitor = SimpleNamespace()
    message = pack_message(INSTRUCTION_TOPIC, build_message(STRING, "caf?"), 0)
    _EpisodeMonitor._on_instruction(monitor, message)
    _EpisodeMonitor._on_instruction(
        monitor, message._replace(data=message.data.replace(b"?", "é".encode("latin-1")))
    )
    assert monitor._instruction == "caf?"
