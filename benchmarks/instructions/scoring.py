"""Scores the sentence sets, which are model-labelled.

In a set, `[MODEL]` selects a model. `> TASK` starts sentences that must be read as TASK, and a bare
`>` starts sentences that must be refused. `#` starts a comment.
"""

from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from perception.errors import PerceptionError
from perception.policies.language.grammar import parse_frame
from perception.policies.language.matcher import InstructionMatcher
from perception.policies.language.normalization import extract_command
from perception.policies.waypoint.instructions import InstructionInterpreter
from perception.policies.waypoint.model import WaypointModel
from perception.sim.instructions import Wording, sample_instruction
from perception.sim.objects import HUES, NAMED_SHAPES

SENTENCE_SETS = ("development", "held_out", "held_out_2")
TASK_NAMES = ("place", "stack", "sort", "order", "recall", "open", "close")

_WORDINGS = ("put the {} on the {}", "could you place the {} on the {}", "the {} goes on the {}")
USER_MODELS = {
    "one": ["pour the water into the bowl"] * 20,
    "few": [
        "pour the water into the bowl",
        "pour the rice into the cup",
        "turn the knob left",
        "turn the dial right",
        "hang the mug on the hook",
        "press the red button",
        "take the lid off the pot",
        "move the spoon from the cup to the bowl",
        "switch on the lamp",
    ]
    * 10,
    "many": [
        *(
            wording.format(f"{size} {dish}", support)
            for wording, size, dish, support in product(
                _WORDINGS, ("big", "small"), ("plate", "cup", "pan"), ("shelf", "rack")
            )
        ),
        *["wipe the shelf", "please wipe the shelf clean", "find the shelf and wipe it"] * 3,
    ],
}

TaskReader = Callable[[str], str]


class Case(NamedTuple):
    model: str
    task: str  # empty if `text` must be refused
    text: str


def read_cases(name: str) -> list[Case]:
    cases, model, task = [], "", ""
    for line in Path(__file__).with_name(f"{name}.txt").read_text(encoding="utf-8").splitlines():
        if line.startswith("["):
            model = line.strip("[]")
        elif line.startswith(">"):
            task = line[1:].strip()
        elif line and not line.startswith("#"):
            cases.append(Case(model, task, line))
    return cases


def make_task_readers(shipped: WaypointModel) -> dict[str, TaskReader]:
    """For each model, a function from an instruction to the task that it is read as."""
    interpreter = InstructionInterpreter(shipped)
    readers = {"shipped": lambda text: interpreter.read_instruction(text).task}
    for name, sentences in USER_MODELS.items():
        matcher = InstructionMatcher(sentences)
        readers[name] = lambda text, matcher=matcher: matcher.match_instruction(text).task
    return readers


def is_accepted(read_task: TaskReader, text: str) -> bool:
    try:
        read_task(text)
    except PerceptionError:
        return False
    return True


def find_errors(cases: list[Case], readers: dict[str, TaskReader]) -> list[Case]:
    def is_correct(case: Case) -> bool:
        read_task = readers[case.model]
        if not is_accepted(read_task, case.text):
            return not case.task
        tasks = (read_task(case.text), case.task)
        actual, expected = (parse_frame(extract_command(task).tokens, ()) for task in tasks)
        return actual == expected

    return [case for case in cases if not is_correct(case)]


def sample_wording(task: str, wording: Wording, rng: np.random.Generator) -> str:
    shape = str(rng.choice(NAMED_SHAPES)) if task == "place" else "cube"
    return sample_instruction(
        task, [(str(color), shape) for color in rng.permutation(list(HUES))], wording, rng
    )
