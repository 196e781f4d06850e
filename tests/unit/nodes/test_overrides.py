"""ROS parameter overrides become validated options, before any node exists."""

import shlex
from pathlib import Path

import pytest
import yaml

from perception.errors import PerceptionError
from perception.nodes.graph import LaunchOptions
from perception.nodes.options import MODES, NODES, OPTIONS
from perception.nodes.overrides import apply_overrides, expand_stack, get_node_name
from perception.nodes.ros_arguments import RosArguments
from support.data import ROOT

STAGES = list(MODES["policy"])
REAL_RIG = ROOT / "launch/rigs/realsense.yaml"


def resolve_options(command_line, nodes=("planner", "simulator"), **flags):
    arguments = RosArguments(["--ros-args", *shlex.split(command_line)])
    return apply_overrides(LaunchOptions(**flags), list(nodes), arguments)[0]


def write_parameter_file(directory, sections):
    content = {pattern: {"ros__parameters": values} for pattern, values in sections.items()}
    (path := directory / "parameters.yaml").write_text(yaml.dump(content, sort_keys=False))
    return f"--params-file {path}"


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("instruction:=yes", "yes"),
        ("instruction:=1.50", "1.50"),
        ("instruction:=\"'step: 1'\"", "step: 1"),
        ("instruction:=\"''\"", None),
        ("model:=~/model", Path.home() / "model"),
        ("model:=007", Path.cwd() / "007"),
        ("goal:=[]", ()),
        ("goal:=bag@1.5", ("bag@1.5",)),
        ("goal:=[1,two]", ("1", "two")),
        ("seed:=0", 0),
        ("mode:=\"''\"", "policy"),
    ],
)
def test_parameter_is_converted_to_option_type(rule, expected):
    assert getattr(resolve_options(f"-p {rule}"), rule.partition(":")[0]) == expected


@pytest.mark.parametrize(
    ("command_line", "expected_error"),
    [
        ("-p seed:=1.5", "`seed` is invalid: expected an integer"),
        ("-p seed:=-1", "`seed` is invalid: expected an integer"),
        ("-p engine:=cuda", "`engine` is invalid: expected one of auto"),
        ("-p mode:=true", "There is no mode 'true'"),
        ("-p 'instruction:=step: 1'", "`instruction` is invalid: expected a single value"),
        (f"-p instruction:={'a' * 1001}", "`instruction` is invalid.*1001 characters"),
        ("-p model:=~no_such_user/model", "`model` is invalid: cannot expand"),
        ("-p goal:=[[a]]", "`goal` is invalid: expected a list of strings"),
        ("-p goal:=[a", "not valid YAML"),
        ("-p speed:=0.05", "`speed` is not a parameter. Set it in the rig file"),
        ("-p use_sim_time:=false", "the rig's `clock` is simulated"),
        (f"-p rig:={REAL_RIG} -p use_sim_time:=True", "the rig's `clock` is system"),
        ("-p seed=1", "takes NAME:=VALUE"),
        ("-p", "needs a value"),
        ("-- --seed=1", "before --ros-args"),
        (f"--params-file {REAL_RIG}", "is not a parameter file"),
    ],
    ids=lambda text: text[:30],
)
def test_invalid_override_is_rejected(command_line, expected_error):
    with pytest.raises(PerceptionError, match=expected_error):
        resolve_options(command_line)


def test_parameter_replaces_flag():
    options = resolve_options("-p seed:=2", seed=1, task="stack")
    assert (options.seed, options.task) == (2, "stack")


def test_unknown_parameter_logs_warning(caplog):
    assert resolve_options("-p modle:=x -p use_sim_time:=true") == LaunchOptions()
    (message,) = caplog.messages
    assert "`modle` is ignored" in message


@pytest.mark.parametrize("options", [LaunchOptions(), LaunchOptions(goal=("1",), instruction="no")])
def test_dumped_parameters_round_trip(tmp_path, options):
    dump = write_parameter_file(tmp_path, {"/sim/perception/planner": options.to_parameters(NODES)})
    assert resolve_options(dump) == options


def test_full_node_name_selects_rig(tmp_path):
    file = write_parameter_file(tmp_path, {"/perception/franka": {"rig": str(REAL_RIG)}})
    assert resolve_options(file, ["franka"]).rig == REAL_RIG
    assert resolve_options(file, ["blackbox"]).rig is None


@pytest.mark.parametrize("pattern", ["franka", "/left/perception/franka", "/left/**"])
def test_rig_for_other_namespace_is_rejected(tmp_path, pattern):
    file = write_parameter_file(tmp_path, {pattern: {"rig": str(REAL_RIG)}})
    with pytest.raises(PerceptionError, match="nodes lie under /perception"):
        resolve_options(file, ["franka"])


def test_remapped_name_and_namespace_select_section(tmp_path):
    sections = {"/left/sim": {"seed": 1}, "/right/sim": {"seed": 2}, "/**/simulator": {"seed": 3}}
    file = write_parameter_file(tmp_path, sections)
    assert resolve_options(f"{file} -r __node:=sim -r __ns:=/left", ["simulator"]).seed == 1


def test_process_name_prefixes_its_nodes(tmp_path):
    arguments = RosArguments(["--ros-args", "-r", "policy:__node:=actor", "-r", "__node:=lab"])
    names = [get_node_name(node, STAGES, arguments) for node in STAGES]
    assert names == ["lab_camera", "lab_encoder", "lab_tokens", "actor"]
    file = write_parameter_file(tmp_path, {"/cell/lab": {"engine": "pytorch"}})
    assert resolve_options(f"{file} -r __node:=lab -r __ns:=/cell", STAGES).engine == "pytorch"


def test_nodes_of_one_process_must_agree_on_declared_parameter(tmp_path):
    sections = {"/**": {"instruction": "a", "engine": "auto"}, "/**/policy": {"instruction": "b"}}
    assert resolve_options(write_parameter_file(tmp_path, sections), STAGES).instruction == "b"
    sections["/**/encoder"] = {"engine": "pytorch"}
    with pytest.raises(PerceptionError, match="auto for camera and pytorch for encoder"):
        resolve_options(write_parameter_file(tmp_path, sections), STAGES)


@pytest.mark.parametrize("mode", MODES)
def test_stack_expands_to_stages_of_mode_parameter(mode):
    arguments = RosArguments(["--ros-args", "-p", f"mode:={mode}"])
    assert expand_stack(["stack"], LaunchOptions(), arguments) == list(MODES[mode])


def test_reference_lists_every_parameter():
    reference = (ROOT / "docs/reference.md").read_text()
    assert not [name for name in OPTIONS if f"\n| `{name}` |" not in reference]
