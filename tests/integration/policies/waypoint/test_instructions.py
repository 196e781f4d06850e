import re

import numpy as np
import pytest
import torch
from benchmarks.instructions import scoring
from hypothesis import given
from hypothesis import strategies as st

from perception.errors import PerceptionError
from perception.policies.language.config import LanguageConfig
from perception.policies.language.sentence_encoder import SentenceEncoder
from perception.policies.waypoint.instruction_parser import Steps
from perception.policies.waypoint.instructions import InstructionInterpreter
from perception.sim.instructions import sample_instruction
from perception.sim.objects import HUES
from perception.utils.hub import fetch_file

WAYPOINTS = {"place": 2, "stack": 2, "sort": 4, "order": 6, "recall": 2, "open": 2, "close": 2}


@pytest.fixture(scope="module")
def interpret(model):
    return InstructionInterpreter(model)


def test_sentence_encoder_matches_transformers():
    transformers = pytest.importorskip("transformers", reason="transformers is not installed")
    config = LanguageConfig()
    sentences = ["open the drawer", "put the purple cylinder in the bin"]
    ours = SentenceEncoder(config)(sentences)
    directory = fetch_file(config.encoder, "model.safetensors").parent  # so no request is sent
    tokens = transformers.AutoTokenizer.from_pretrained(directory)(
        sentences, padding=True, return_tensors="pt"
    )
    theirs = transformers.AutoModel.from_pretrained(directory)(**tokens).last_hidden_state
    assert torch.equal(ours.present, tokens["attention_mask"].bool())
    torch.testing.assert_close(
        ours.in_context[ours.present], theirs[ours.present], atol=1e-4, rtol=0
    )


@given(st.sampled_from(sorted(WAYPOINTS)), st.permutations(list(HUES)), st.integers(0, 1000))
def test_interpreter_maps_paraphrase_to_task_steps(interpret, task, colors, seed):
    text = sample_instruction(
        task, [(name, "cube") for name in colors], "unseen", np.random.default_rng(seed)
    )
    exists, leaves, _, closed = Steps.from_packed(interpret(text)).role.T
    assert (exists.sum(), leaves.argmax()) == (WAYPOINTS[task] + 1, WAYPOINTS[task]), text
    assert closed[: WAYPOINTS[task]].tolist() == [1, 0] * (WAYPOINTS[task] // 2), text


def test_interpreter_ignores_case_whitespace_and_punctuation(interpret):
    clean = interpret("stack the red cube on the blue cube")
    assert torch.equal(interpret("  Stack the RED cube\ton the blue cube!\n"), clean)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", "there is no instruction"),
        ("stop", "never learnt 'stop'"),
        ("don't put the red cube in the tray", "never learnt 'do', 'not'"),
        ("put the orange cube in the tray", "never learnt 'orange'"),
        ("the the the", "is not a task"),
        ("red", "is not a task"),
        ("take the red cube out of the tray", "is not a task"),
        ("put the red cube in the drawer", "is not a task"),
        ("is the drawer open?", "is a question.*nearest known instructions are .*drawer"),
        pytest.param("put the red cube in the tray " * 100_000, "limit is 1000", id="3 MB"),
        pytest.param("open the drawer\udce9", "not valid UTF-8", id="Latin-1 argument"),
    ],
)
def test_interpreter_refuses_unknown_instruction_with_reason(interpret, text, reason):
    with pytest.raises(PerceptionError, match=reason):
        interpret(text)


@pytest.mark.parametrize("name", scoring.SENTENCE_SETS)
def test_sentence_set_is_refused_or_read_as_labelled(model, name):
    assert scoring.find_errors(scoring.read_cases(name), scoring.make_task_readers(model)) == []


@pytest.mark.parametrize("wording", ["seen", "unseen", "plain"])
def test_simulator_wording_is_read_with_same_objects_in_same_order(interpret, wording):
    rng = np.random.default_rng(0)

    def list_colors(text):
        colors = re.findall("|".join(HUES), text)
        is_fronted = re.search(r"\bon\w* [^,]*, (?!then|and|next|after)\w+ the", text)
        return colors[::-1] if is_fronted else colors

    for task in scoring.TASK_NAMES * 6:
        text = scoring.sample_wording(task, wording, rng)
        assert list_colors(interpret.read_instruction(text).task) == list_colors(text), text
