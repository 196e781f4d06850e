"""An architecture from another package works with every command."""

import json

import numpy as np
import pytest

from perception.api import PerceptionError, Pipeline, make_frame
from perception.cli.main import main
from perception.datasets.recording import Recording, find_bags
from perception.sim.tasks import get_task

INSTRUCTION = "put the red cube in the tray"


def test_train_stores_architecture_and_instruction(toy_model):
    config = json.loads((toy_model / "model.json").read_text())
    assert (config["architecture"], config["language"]["example"]) == ("toy", INSTRUCTION)
    assert json.loads((toy_model / "training.json").read_text()) == {"episodes": 1, "steps": 400}


def test_build_checks_parity_of_plugin_network(toy_model, capsys):
    assert main(f"build --model {toy_model} --engine openvino".split()) == 0
    assert "toy: openvino" in capsys.readouterr().out


def test_replay_error_is_below_stand_still_baseline(toy_model, demonstrations, tmp_path):
    bag = find_bags([demonstrations])[0]
    assert main(f"replay {bag} --model {toy_model} --out {tmp_path}".split()) == 0
    (summary,) = json.loads((tmp_path / "summary.json").read_text())["bags"]
    error = summary["error"]["position_mm"]
    assert summary["holds"] == 0
    assert error["policy"] < 0.7 * error["stand_still"]


def test_eval_runs_plugin_in_closed_loop(toy_model, tmp_path, monkeypatch):
    monkeypatch.setattr(get_task("place"), "time_limit", 1.0)
    assert main(f"eval --model {toy_model} --episodes 1 --out {tmp_path}".split()) == 0
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["failures"] == [f"{INSTRUCTION}: out of time"]


def test_api_acts_and_holds_after_refusal(toy_model, demonstrations):
    pipeline, observation = (
        Pipeline(toy_model),
        next(iter(Recording(find_bags([demonstrations])[0]))),
    )
    (view,) = observation.frames
    frame = make_frame(view.color, view.depth, view.intrinsics.matrix, view.pose)
    chunk = pipeline.act(pipeline.tokens(frame, view.joints, observation.hand.width, 0.0))
    assert pipeline.task == INSTRUCTION
    assert np.linalg.norm(chunk.poses[-1] - observation.hand.pose) > 0.01
    with pytest.raises(PerceptionError):
        pipeline.instruct("open the drawer")
    chunk = pipeline.act(pipeline.tokens(frame, view.joints, observation.hand.width, 0.1))
    assert len(chunk.times) == 0
