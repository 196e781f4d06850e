"""Models whose model.json has no `language.instructions`, here with the shipped weights."""

import json

import numpy as np
import pytest
from benchmarks.instructions import scoring

from perception.errors import PerceptionError
from perception.policies.language.matcher import InstructionMatcher
from perception.policies.language.normalization import extract_command
from perception.policies.language.recovery import CooccurrenceGraph
from perception.policies.language.vocabulary import build_vocabulary
from perception.policies.waypoint.instructions import (
    InstructionInterpreter,
    list_training_sentences,
)
from perception.policies.waypoint.model import WaypointModel
from support.data import ROOT


def load_stored_model(name, directory, **language):
    config = json.loads((ROOT / f"tests/fixtures/stored_models/{name}.json").read_text())
    config["language"] |= language
    (directory / "model.json").write_text(json.dumps(config))
    (directory / "weights.safetensors").symlink_to(ROOT / "models/policy/weights.safetensors")
    return WaypointModel.load(directory)


def test_one_sentence_model_needs_no_upgrade(tmp_path):
    interpreter = InstructionInterpreter(load_stored_model("one_sentence", tmp_path))
    cases = [case for case in scoring.read_cases("development") if case.model == "one"]
    readers = {"one": lambda text: interpreter.read_instruction(text).task}
    assert scoring.find_errors(cases, readers) == []
    assert "sentence_encoder" not in vars(interpreter)  # the sentence encoder was never loaded


def test_few_sentence_model_accepts_recovered_sentences_and_names_upgrade(tmp_path):
    interpreter = InstructionInterpreter(load_stored_model("few_sentences", tmp_path))
    for task in ("pour the water into the bowl", "open the drawer", "put the red cube in the tray"):
        assert interpreter.read_instruction(f"Can you {task}, thanks").task == task
    for text in (
        "pour the bowl into the water",
        "pour the water into the cup",
        "put the tray in the red cube",
        "put the green cube in the tray",
        "stack the green cube on the red cube",
        "the red cube",
    ):
        with pytest.raises(PerceptionError, match=r"add them to `language\.instructions`"):
            interpreter(text)


def test_listing_instructions_upgrades_model(tmp_path):
    model = load_stored_model("few_sentences", tmp_path, instructions=["turn the knob left"])
    assert (
        InstructionInterpreter(model).read_instruction("Turn the knob left!").task
        == "turn the knob left"
    )


@pytest.mark.parametrize(
    ("text", "logits", "expected"),
    [
        ("pour the rice into the cup", {"pour the rice into the cup": 10}, True),
        ("pour the cup into the rice", {"pour the rice into the cup": 10}, False),
        ("pour the rice into the bowl", {"pour the rice into the bowl": 10}, False),
        ("pour the rice", {"pour the rice": 10}, False),
        ("turn the knob left", {"turn the knob left": 10, "turn the left knob": 2}, True),
        ("turn the left knob", {"turn the knob left": 10, "turn the left knob": 12}, False),
    ],
)
def test_is_training_sentence_needs_exact_words_and_clear_order(tmp_path, text, logits, expected):
    vocabulary = load_stored_model("few_sentences", tmp_path).config.language.vocabulary
    actual = CooccurrenceGraph(vocabulary).is_training_sentence(
        extract_command(text), lambda sentences: [logits.get(x, -5) for x in sentences]
    )
    assert actual == expected


def test_stored_copy_of_shipped_model_recovers_all_sentences(model):
    language = model.config.language
    assert build_vocabulary(list(language.instructions)) == language.vocabulary
    stored = language.model_copy(update={"instructions": ()})
    assert list_training_sentences(stored) == list_training_sentences(language)


def test_model_trained_on_simulator_wordings_recovers_only_its_task(model):
    rng = np.random.default_rng(0)
    said = [scoring.sample_wording("place", "seen", rng) for _ in range(200)]
    update = {"instructions": (), "example": said[0], "vocabulary": build_vocabulary(said)}
    matcher = InstructionMatcher(
        list_training_sentences(model.config.language.model_copy(update=update))
    )
    assert all(scoring.is_accepted(matcher.match_instruction, text) for text in said)
    for text in ("open the drawer", "put the red cube on the blue cube", "lift the red cube"):
        assert not scoring.is_accepted(matcher.match_instruction, text)
