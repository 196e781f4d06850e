"""Prints how many sentences of each set are read correctly, and lists the others."""

import numpy as np

from benchmarks.instructions.scoring import (
    SENTENCE_SETS,
    TASK_NAMES,
    find_errors,
    is_accepted,
    make_task_readers,
    read_cases,
    sample_wording,
)
from perception.policies.waypoint.model import WaypointModel

_SAMPLES_PER_TASK = 100

readers = make_task_readers(WaypointModel.load())
for name in SENTENCE_SETS:
    cases = read_cases(name)
    errors = find_errors(cases, readers)
    for label, should_accept in (("refused", False), ("accepted as their task", True)):
        total, wrong = (sum(bool(x.task) == should_accept for x in xs) for xs in (cases, errors))
        print(f"{name}: {total - wrong} of {total} {label}")
    for case in errors:
        print(f"  wrong: {case.model}: {case.text}")

rng = np.random.default_rng(0)
for wording in ("fixed", "seen", "unseen", "plain"):
    texts = [sample_wording(task, wording, rng) for task in TASK_NAMES * _SAMPLES_PER_TASK]
    accepted_count = sum(is_accepted(readers["shipped"], text) for text in texts)
    print(f"the simulator's {wording} wording: {accepted_count} of {len(texts)} accepted")
