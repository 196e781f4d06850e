"""Instruction templates for the simulated tasks.

`fixed` is one sentence about the same objects in every episode, as in a single-task recording.
`seen` and `unseen` name any objects, and share a vocabulary but no template. Both add a random
prefix and suffix, even if the result is ungrammatical. `plain` is `unseen` without those.
"""

from typing import Literal

import numpy as np

from perception.errors import PerceptionError
from perception.policies.language.config import LanguageConfig
from perception.policies.language.vocabulary import split_words

Wording = Literal["fixed", "seen", "unseen", "plain"]

_SYNONYMS = {
    "put": ("put", "place", "set", "drop", "move"),
    "take": ("pick up", "take", "grab", "get", "fetch", "lift"),
    "in": ("in", "into", "inside"),
    "on": ("on", "onto", "on top of"),
    "tray": ("tray", "bin", "box"),
    "then": ("then", "and then", "next", "after that"),
    "pull": ("pull", "slide"),
    "push": ("push", "slide"),
    "shut": ("shut", "closed"),
    "wipe": ("wipe", "clean", "erase", "rub out"),
    "line": ("line", "mark"),
    "cube": ("cube", "block"),
    "small cube": ("small cube", "small block"),
    "cylinder": ("cylinder", "can"),
    "bar": ("bar", "stick"),
}
# Sampled from a child generator, so that an entry here changes no other random choice of a seed.
_EXTRA_SYNONYMS = {
    "cup": ("cup", "mug"),
    "pour": ("pour", "empty"),
    "insert": ("insert", "push", "slide"),
    "hole": ("hole", "socket"),
    "swing": ("pull", "swing"),
}
_PREFIXES = ("", "", "", "please ", "now ", "could you ", "robot, ", "i want you to ")
_SUFFIXES = ("", "", "", "", ".", " please", " for me", " now")

# Numbered fields are the task's objects. The last three templates of a task are the unseen ones.
_TEMPLATES = {
    "place": (
        "{put} the {0} {in} the {tray}",
        "{take} the {0} and {put} it {in} the {tray}",
        "the {0} goes {in} the {tray}",
        "bring the {0} to the {tray}",
        "{in} the {tray}, {put} the {0}",
        "{put} {0} {in} {tray}",
        "tidy the {0} away",
        "find the {0}, {then} carry it over to the {tray}",
        "make sure that the {0} ends up {in} the {tray}",
        "the {tray} is where the {0} should go",
        "{take} the {0}, {then} bring it to the {tray}",
        "the {0} should end up {in} the {tray}",
        "find the {tray} and {put} the {0} {in} it",
    ),
    "stack": (
        "stack the {0} {on} the {1}",
        "{put} the {0} {on} the {1}",
        "{take} the {0} and stack it {on} the {1}",
        "the {0} goes {on} the {1}",
        "{on} the {1}, {put} the {0}",
        "stack {0} {on} {1}",
        "find the {0}, {then} {put} it down {on} the {1}",
        "make sure that the {0} ends up {on} the {1}",
        "build a tower with the {0} {on} the {1}",
        "{take} the {0}, {then} {put} it {on} the {1}",
        "the {0} should end up {on} the {1}",
        "{on} the {1}, stack the {0}",
    ),
    "sort": (
        "{put} both green {cube}s {in} the {tray}",
        "sort the green {cube}s {in} the {tray}",
        "{take} the two green {cube}s and {put} them {in} the {tray}",
        "all green {cube}s go {in} the {tray}",
        "collect the green {cube}s",
        "{in} the {tray}, {put} all of the green {cube}s",
        "bring both of the green {cube}s to the {tray}",
        "both green {cube}s should end up {in} the {tray}",
        "find all the green {cube}s and bring them to the {tray}",
        "collect the two green {cube}s {in} the {tray}",
    ),
    "order": (
        "{put} the {0}, {then} the {1}, {then} the {2} {in} the {tray}",
        "{put} the {0} {in} the {tray}, {then} the {1}, {then} the {2}",
        "first the {0}, second the {1}, and last the {2}",
        "in this order, {take} the {0}, the {1} and the {2}",
        "{0}, {then} {1}, {then} {2}",
        "the {0} goes {in} the {tray} first, the {1} second and the {2} third",
        "fill the {tray}: start with the {0}, {then} the {1}, and finish with the {2}",
        "{take} the {0}, {then} {take} the {1}, and finally the {2}",
        "bring the {0}, the {1} and the {2} to the {tray} in that order",
        "first {put} the {0} {in} the {tray}, {then} the {1}, and finally the {2}",
        "start with the {0}, {then} {take} the {1}, and last the {2}",
        "the {0}, the {1} and the {2} go {in} the {tray}, in this order",
    ),
    "recall": (
        "{put} the {cube} that matches the card {in} the {tray}",
        "remember the card, {then} {take} the {cube} of its colour",
        "look at the card and {put} the matching {cube} {in} the {tray}",
        "the {cube} with the colour of the card goes {in} the {tray}",
        "bring the {cube} of the colour that you were shown",
        "{in} the {tray}, {put} the {cube} of the same color as the card",
        "remember the colour of the card and bring the matching {cube} to the {tray}",
        "the {cube} that matches the card should end up {in} the {tray}",
        "{take} the {cube} with the same colour as the card",
    ),
    "open": (
        "open the drawer",
        "{pull} the drawer open",
        "{take} the handle and {pull} the drawer out",
        "make sure that the drawer ends up open",
        "open up the cabinet",
        "find the drawer, {then} open it",
        "the drawer should be open",
        "{pull} open the drawer",
        "{take} the handle, {then} open the drawer",
        "the drawer of the cabinet should end up open",
    ),
    "close": (
        "close the drawer",
        "{push} the drawer {shut}",
        "{take} the handle and {push} the drawer in",
        "make sure that the drawer ends up {shut}",
        "shut the cabinet",
        "find the drawer, {then} close it",
        "the drawer should be {shut}",
        "{push} {shut} the drawer",
        "{take} the handle, {then} close the drawer",
        "the drawer of the cabinet should end up {shut}",
    ),
    "wipe": (
        "{wipe} the {line}",
        "{wipe} the black {line} off the table",
        "find the {line}, {then} {wipe} it",
        "the {line} should go",
        "find the black {line} and {wipe} it",
        "{wipe} the {line} off",
        "the black {line} should go off the table",
    ),
    "pour": (
        "{pour} the {0} into the bowl",
        "{take} the {0} and {pour} it into the bowl",
        "find the {0}, {then} {pour} it into the bowl",
        "into the bowl, {pour} the {0}",
        "{pour} {0} into bowl",
        "{take} the {0}, {then} {pour} it into the bowl",
        "find the bowl and {pour} the {0} into it",
        "find the {0} and {pour} it into the bowl",
    ),
    "door": (
        "open the door",
        "{swing} the door open",
        "{take} the handle and {swing} the door open",
        "make sure that the door ends up open",
        "find the door, {then} open it",
        "the door should be open",
        "{swing} open the door",
        "{take} the handle, {then} {swing} the door open",
        "the door should end up open",
    ),
    "clear": (
        "{put} all the {0}s {in} the {tray}",
        "{take} all the {0}s and {put} them {in} the {tray}",
        "all {0}s go {in} the {tray}",
        "clear the {0}s away",
        "{in} the {tray}, {put} all of the {0}s",
        "bring all of the {0}s to the {tray}",
        "make sure that the {0}s end up {in} the {tray}",
        "all the {0}s should end up {in} the {tray}",
        "find all the {0}s and bring them to the {tray}",
        "find the {tray} and {put} all the {0}s {in} it",
    ),
    "insert": (
        "{insert} the {0} into the {hole}",
        "{take} the {0} and {insert} it into the {hole}",
        "the {0} goes into the {hole}",
        "into the {hole}, {insert} the {0}",
        "find the {0}, {then} {insert} it into the {hole}",
        "make sure that the {0} ends up in the {hole}",
        "{take} the {0}, {then} {insert} it into the {hole}",
        "the {0} should end up in the {hole}",
        "find the {hole} and {insert} the {0} into it",
    ),
    "upright": (
        "stand the {0} up",
        "{take} the {0} and stand it up",
        "find the {0}, {then} stand it up",
        "stand {0} up",
        "stand up the {0}",
        "{take} the {0}, {then} stand it up",
        "find the {0} and stand it up",
    ),
}
_UNSEEN_TEMPLATE_COUNT = 3


def select_wording(language: LanguageConfig) -> Wording:
    """Return the hardest wording that the model's vocabulary covers."""
    return (
        "unseen" if language.vocabulary.keys() >= set(split_words(" ".join(_PREFIXES))) else "fixed"
    )


def sample_instruction(
    task: str, objects: list[tuple[str, str]], wording: Wording, rng: np.random.Generator
) -> str:
    """Return a sentence about `objects`, each given as its adjectives and its shape.

    Args:
        task: A key of `_TEMPLATES`, or else the only template, which then serves every wording.
    """

    def choose_option(options: tuple[str, ...], generator: np.random.Generator = rng) -> str:
        return options[0 if wording == "fixed" else generator.integers(len(options))]

    templates = _TEMPLATES.get(task, (task,) * (_UNSEEN_TEMPLATE_COUNT + 1))
    template = choose_option(
        templates[-_UNSEEN_TEMPLATE_COUNT:]
        if wording in ("unseen", "plain")
        else templates[:-_UNSEEN_TEMPLATE_COUNT]
    )
    words = {name: choose_option(options) for name, options in _SYNONYMS.items()}
    prefix, suffix = ("", "") if wording == "plain" else map(choose_option, (_PREFIXES, _SUFFIXES))
    extra_rng = rng.spawn(1)[0]
    words |= {name: choose_option(options, extra_rng) for name, options in _EXTRA_SYNONYMS.items()}
    names = [f"{modifiers} {words.get(shape, shape)}" for modifiers, shape in objects]
    try:
        return prefix + template.format(*names, **words) + suffix
    except (LookupError, ValueError) as error:
        raise PerceptionError(
            f"The instruction template {template!r} is invalid for {len(names)} objects: {error!r}."
        ) from error
