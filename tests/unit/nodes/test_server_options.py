import pytest

from perception.cli.main import build_parser
from perception.errors import PerceptionError
from perception.nodes.graph import LaunchOptions, describe_processes, group_nodes

URL = "ws://127.0.0.1:8000"


def test_policy_server_needs_no_encoder_and_rerun_adds_viewer(tmp_path):
    options = LaunchOptions(policy_server=URL, rerun=str(tmp_path / "run.rrd"))
    processes = describe_processes(options, split=False)
    stack, viewer = (build_parser().parse_args(processes[name]) for name in ("stack", "viewer"))
    assert (stack.names, stack.policy_server) == (["camera", "policy"], URL)
    assert (viewer.names, viewer.rerun) == (["viewer"], options.rerun)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"policy_server": URL, "model": "model"}, "replaces the model"),
        ({"policy_server": URL, "mode": "planner"}, "replaces the model"),
        ({"policy_preset": "droid"}, "needs a `policy_server`"),
        ({"rerun": __file__}, "must be a new file"),
        ({"rerun": "window"}, "no display"),
    ],
)
def test_group_nodes_rejects_invalid_options(values, message, monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(PerceptionError, match=message):
        group_nodes(LaunchOptions(**values), split=False)
