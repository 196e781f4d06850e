"""Builds and filters the training and validation examples."""

import logging
from collections import Counter, defaultdict

from perception.datasets.feature_cache import EpisodeFeatures
from perception.errors import PerceptionError
from perception.policies.language.vocabulary import split_words
from perception.policies.training_data import TrainingData
from perception.policies.waypoint.config import MAX_WAYPOINTS
from perception.policies.waypoint.training.demonstration import Demonstration
from perception.policies.waypoint.training.representability import describe_unrepresentable_motion
from perception.policies.waypoint.training.views import Example, get_initial_points

_log = logging.getLogger(__name__)

_MIN_EPISODES_FOR_OUTLIERS = 20  # from which a unique step sequence counts as an operator error


def build_examples(data: TrainingData) -> tuple[list[Example], list[Example]]:
    """Returns the training and the validation examples."""
    episodes = data.label_episodes()
    demonstrations = [x for x in episodes if x.features.correction_spans is None]
    if rollout_count := len(episodes) - len(demonstrations):
        message = (
            f"{rollout_count} of the bags are a policy's rollouts with corrections, "
            "which only `--architecture dense` learns from."
        )
        if not demonstrations:
            raise PerceptionError(message)
        _log.warning("%s Leaving them out.", message)
    usable = filter_usable_examples([make_example(*x) for x in demonstrations])
    _check_representable(usable)
    return data.split_episodes(usable)


def _check_representable(examples: list[Example]) -> None:
    motions = Counter(describe_unrepresentable_motion(x.demonstration) for x in examples)
    motion, count = motions.most_common(1)[0]
    if motion:
        raise PerceptionError(
            f"In {count} of {len(examples)} demonstrations, {motion}. The waypoint policy "
            "cannot learn that. Train with `--architecture dense`."
        )


def make_example(features: EpisodeFeatures, instruction: str) -> Example:
    demonstration = Demonstration(features.trajectory, get_initial_points(features))
    return Example(features, demonstration, instruction)


def filter_usable_examples(examples: list[Example]) -> list[Example]:
    """One instruction must always mean the same steps."""
    if not any(example.demonstration.moving.any() for example in examples):
        raise PerceptionError("The arm never moves in these bags, so there is nothing to imitate.")
    counts: dict[tuple[str, ...], Counter[tuple[str, ...]]] = defaultdict(Counter)
    for _, demonstration, instruction in examples:
        counts[tuple(split_words(instruction))][demonstration.kinds] += bool(
            demonstration.moving.any()
        )
    usable, total_counts = [], Counter(example.demonstration.kinds for example in examples)
    for example in examples:
        bag, kinds = example.features.source.location, example.demonstration.kinds
        majority_kinds = counts[tuple(split_words(example.instruction))].most_common(1)[0][0]
        if not example.demonstration.moving.any():
            _log.warning("Leaving out %s: the arm never moves.", bag)
        elif kinds != majority_kinds:
            _log.warning(
                "Leaving out %s: its steps are %s, but for its instruction they are mostly %s.",
                *(bag, ", ".join(kinds), ", ".join(majority_kinds)),
            )
        elif len(kinds) > MAX_WAYPOINTS:
            _log.warning("Leaving out %s: it has %d waypoints.", bag, len(kinds))
        elif total_counts[kinds] == 1 and len(examples) >= _MIN_EPISODES_FOR_OUTLIERS:
            _log.warning("Leaving out %s: no other bag has the steps %s.", bag, ", ".join(kinds))
        else:
            usable.append(example)
    if not usable:
        raise PerceptionError(
            f"No bag is left. A task may have {MAX_WAYPOINTS} waypoints; "
            "record the parts of a longer one as tasks of their own."
        )
    return usable
