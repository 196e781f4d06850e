import shutil
import sys

import pytest
from safetensors.torch import load_file, save_file

from perception.cli.main import main
from support.data import ROOT


@pytest.mark.parametrize(
    ("command", "expected_error"),
    [
        ("up --rig {tmp}/none.yaml", "Cannot read"),
        ("up --model {tmp}", "There is no model in"),
        ("up --mode planer", "The modes are policy, planner, external"),
        ("up --goal {tmp}", "is for the planner"),
        (
            "up --mode planner --model {root}/models/policy",
            "holds a policy, but this needs a planner",
        ),
        ("eval --task play --out {tmp}/out", "no success condition"),
        ("eval --mode external --out {tmp}/out", "needs --rig"),
        ("eval --blank --rig {root}/launch/rigs/sim.yaml --out {tmp}/out", "a simulated task"),
        ("goal {tmp}/none.png --out {tmp}/out", "needs depth and calibration"),
        ("demo --rig {root}/launch/rigs/zed.yaml --out {tmp}/out", "only a simulated rig"),
        ("demo --task juggle", "The tasks are place"),
        ("replay {tmp}/none --out {tmp}/out", "There is no bag at"),
        ("replay {tmp} --out {tmp}/out", "no .mcap or .db3 file"),
        (
            "train policy {tmp} --size 200 200 --out {tmp}/out",
            "not a multiple of the patch size, 14 px",
        ),
        ("train policy {tmp} --size 1400 1400 --out {tmp}/out", "exceed the token budget"),
        ("collect --out /dev/null/bags", "Not a directory"),
    ],
)
def test_main_reports_invalid_arguments(command, expected_error, tmp_path, capsys):
    assert main(command.format(tmp=tmp_path, root=ROOT).split()) == 1
    assert expected_error in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_main_names_extra_of_missing_package(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "mujoco", None)
    assert main(["up"]) == 1
    assert 'pip install ".[sim]"' in capsys.readouterr().err


def test_build_rejects_model_without_normalization_statistics(tmp_path, capsys):
    weights = shutil.copytree(ROOT / "models/policy", tmp_path / "model") / "weights.safetensors"
    tensors = {
        name: x.clone() for name, x in load_file(weights).items() if "action_scale" not in name
    }
    save_file(tensors, weights)
    assert main(["build", "--model", str(weights.parent)]) == 1
    assert "action_scale" in capsys.readouterr().err


def test_doctor_passes_on_test_machine(capsys):
    assert main(["doctor"]) == 0
    assert "agrees with the fp32 reference" in capsys.readouterr().out
