import json
import subprocess
import sys
from argparse import Namespace
from types import SimpleNamespace

import pytest

from perception.cli import engine_builder, outputs
from perception.cli.main import main
from perception.engines.cache import get_or_build_file
from perception.errors import PerceptionError
from perception.utils.outputs import lock_directory
from support.data import ROOT
from support.disk import read_tree, write_tree

RIG = ROOT / "launch/rigs/sim.yaml"


def make_output(index_name, index, *names):
    return {index_name: json.dumps(index).encode()} | dict.fromkeys(names, b"previous")


def make_model(kind, backbone="facebook/dinov2-small", *names):
    config = {"kind": kind, "encoder": {"backbone": backbone}, "memory": {}}
    return make_output("model.json", config, "weights.safetensors", "training.json", *names)


# As version 0.1.0 wrote them, which left one replay's arrays beside the next one's.
RESULTS = {
    "replay": make_output(
        "summary.json",
        {"frames": 1, "partial": False, "bags": []},
        *("report.html", "actions.npz", "tokens.npz", "000_a/states.npz", "1000_b/replay.rrd"),
    ),
    "track": make_output(
        "summary.json", {"frames": 1, "encoder": {}}, "overlay.mp4", "masks/000000.png"
    ),
    "eval": make_output("summary.json", {"episodes": 1, "successes": 1, "failed_seeds": []}),
    "trials": make_output("summary.json", {"rig": "", "episodes": 1, "successes": 1}),
    "demo": make_output(
        "summary.json", {"episodes": 1, "successes": 1, "latency_p50_p99_ms": {}}, "demo.mp4"
    ),
    "policy": make_model("policy", "./backbone", "backbone/config.json"),
    "planner": make_model("planner"),
    "trunk": make_model("trunk"),
    "encoder": make_output(
        "config.json", {"model_type": "", "is_whole": True}, "model.safetensors", "training.json"
    ),
}
FORMATS = outputs.MODELS | {
    "replay": outputs.REPLAY,
    "track": outputs.TRACK,
    "eval": outputs.EVALUATION,
    "demo": outputs.DEMO,
    "encoder": outputs.ENCODER,
}
COMMANDS = {
    "replay": "replay {input}",
    "track": "track {input} --point 1 1 --overwrite",
    "eval": "eval --model {input}",
    "trials": "eval --rig {input}",
    "demo": "demo --model {input}",
    "policy": "train policy {input} --overwrite",
    "planner": "train planner none --from {input} --overwrite",
    "trunk": "pretrain hop {input} --overwrite",
    "encoder": "pretrain tobo none --backbone {input} --overwrite",
    "build": "build --model {input}",
    "goal": f"goal --rig {RIG}",
    "record": f"record --rig {RIG}",
    "collect": "collect",
}


def run_command(name, output_directory, input_path="none"):
    return main([*COMMANDS[name].format(input=input_path).split(), "--out", str(output_directory)])


@pytest.mark.parametrize("name", FORMATS)
def test_output_replaces_all_previous_files(name, tmp_path):
    other_files = {".hidden": b"user"}
    if name != "replay":
        other_files |= {"README.md": b"user", "masks/first.png": b"user"}
    write_tree(tmp_path, RESULTS[name] | other_files)
    new_files = {FORMATS[name].index_name: b"new", "masks/000001.png": b"new"}
    with outputs.open_output(Namespace(out=tmp_path), FORMATS[name]) as staging:
        write_tree(staging, new_files)
    assert read_tree(tmp_path) == new_files | other_files
    assert [path.name for path in tmp_path.glob("*/")] == ["masks"]


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        *(
            (name, contents)
            for name, output_format in FORMATS.items()
            for other, contents in RESULTS.items()
            if other != name and {output_format.index_name, "training.json"} & set(contents)
            if output_format.index_name in contents or "training.json" in output_format.patterns
        ),
        ("replay", RESULTS["policy"]),
        ("replay", RESULTS["replay"] | {"000_a/notes.txt": b""}),
        ("replay", {"report.html": b""}),
        ("eval", {"summary.json": b"\xff"}),
        ("demo", {"demo.mp4": b""}),
        ("track", {"masks/000000.png": b""}),
        ("policy", make_model("policy", "facebook/dinov2-small", "backbone/config.json")),
        ("encoder", make_output("config.json", {"model_type": "vit"}, "model.safetensors")),
    ],
)
def test_command_refuses_files_that_it_did_not_write(name, contents, tmp_path, capsys):
    assert run_command(name, write_tree(tmp_path, contents)) == 1
    assert "is not from an earlier `perception" in capsys.readouterr().err
    assert read_tree(tmp_path) == contents


def test_replay_does_not_delete_through_symbolic_link(tmp_path):
    other = write_tree(tmp_path / "other", {"tokens.npz": b"user"})
    (write_tree(tmp_path / "out", RESULTS["replay"]) / "002_c").symlink_to(other)
    with pytest.raises(PerceptionError, match="002_c"):
        outputs.REPLAY.find_previous_files(tmp_path / "out")


def test_training_needs_overwrite_flag(tmp_path, capsys):
    write_tree(tmp_path, RESULTS["policy"])
    assert main(["train", "policy", "none", "--out", str(tmp_path)]) == 1
    assert "add --overwrite" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["policy", "planner"])
def test_shipped_model_is_recognised(kind):
    files = outputs.MODELS[kind].find_previous_files(ROOT / "models" / kind)
    assert {file.name for file in files} == {"model.json", "weights.safetensors", "training.json"}


@pytest.mark.parametrize("name", [name for name in COMMANDS if "{input}" in COMMANDS[name]])
@pytest.mark.parametrize("input_name", ["out", "out/input", "link"])
def test_command_refuses_output_that_contains_input(name, input_name, tmp_path, capsys):
    (tmp_path / "out/input").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "out/input")
    assert run_command(name, tmp_path / "out", tmp_path / input_name) == 1
    assert "is or contains the input" in capsys.readouterr().err


@pytest.mark.parametrize("name", COMMANDS)
def test_command_refuses_locked_output(name, tmp_path, capsys):
    with lock_directory(tmp_path):
        assert run_command(name, tmp_path) == 1
    assert f"Another perception command is writing to {tmp_path}" in capsys.readouterr().err


def test_killed_command_keeps_previous_output_and_leaves_no_lock(tmp_path):
    write_tree(tmp_path, RESULTS["replay"])
    code = (
        "import argparse, pathlib, sys; from perception.cli.outputs import REPLAY, open_output\n"
        "with open_output(argparse.Namespace(out=pathlib.Path(sys.argv[1])), REPLAY) as staging:\n"
        "    (staging / 'tokens.npz').touch(); print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, tmp_path], **pipes) as process:
        assert process.stdout.readline()
        with pytest.raises(PerceptionError, match="Another"), lock_directory(tmp_path):
            pass
        process.kill()
    assert read_tree(tmp_path).items() >= RESULTS["replay"].items()
    with outputs.open_output(Namespace(out=tmp_path), outputs.REPLAY) as staging:
        write_tree(staging, {"summary.json": b"new"})
    assert read_tree(tmp_path) == {"summary.json": b"new"}


def test_build_replaces_only_its_own_engines(tmp_path, monkeypatch, capsys):
    network = SimpleNamespace(name="policy", digest="first")

    def load_engine(network):
        return SimpleNamespace(
            name="", file=get_or_build_file(network, ".onnx", "", network.digest.encode)
        )

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(engine_builder, "fetch_file", lambda *_: None)
    monkeypatch.setattr(engine_builder, "_create_networks", lambda *_: [network])
    monkeypatch.setattr(
        engine_builder, "choose_runtime", lambda _: SimpleNamespace(load=load_engine)
    )
    arguments = ["build", "--out", str(output_directory := tmp_path / "out")]
    assert main(arguments) == 0
    network.digest = "second"
    assert main(arguments) == 0
    assert read_tree(output_directory) == {"policy.onnx": b"second"}
    write_tree(output_directory, {"policy.onnx": b"user"})
    assert main(arguments) == 1
    assert "is not from an earlier `perception build`" in capsys.readouterr().err
    assert read_tree(output_directory) == {"policy.onnx": b"user"}
