"""General English: function words, and the few verbs that the grammar must know."""

import re

ARTICLES = frozenset(["the", "a", "an", "this", "that", "these", "those"])
PRONOUNS = frozenset(["it", "them"])
# Unlike articles, these stay in the noun phrase as modifiers.
DETERMINERS = frozenset(["all", "two", "three", "each", "every", "some", "my", "your", "its"])
PREPOSITIONS = frozenset(
    {"in", "on", "to", "from", "off", "out_of", "under", "over", "above", "below", "behind", "at"}
    | {"beside", "near", "with", "through", "across", "around", "along", "against", "towards"}
    | {"between", "by", "in_front_of"}
)
PARTICLES = frozenset(
    {"up", "down", "out", "away", "back", "left", "right", "forward", "backward", "open", "close"}
    | {"in", "on", "off", "over", "around"}
)
CONJUNCTIONS = frozenset([",", "and", "then"])
# The index of the step that each one marks.
ORDINALS = {"first": 0, "second": 1, "third": 2, "fourth": 3, "fifth": 4, "last": -1}

MOVE = "put"
# With a destination, these all mean `MOVE`. Verbs of manner, such as "drop" or "push", do not.
MOVE_VERBS = frozenset([MOVE, "place", "set", "move", "bring", "carry"])
GRASP = "take"
# In a clause that prepares for the next one, these all mean `GRASP`.
GRASP_VERBS = frozenset([GRASP, "pick_up", "grab", "grasp", "get", "fetch", "lift"])
ATTENTION_VERBS = frozenset(["find", "locate", "look_at", "look_for", "remember"])
# States that are also the verb for reaching them.
STATE_VERBS = frozenset(["open", "close"])
# "X goes in Y" and "X should be open" are commands. "X is in Y" is one only after "make sure".
SHOULD_GO, SHOULD_BE, IS = "should_go", "should_be", "is"
ENSURE, WANT, MATCHING, IN_ORDER = "make_sure", "i_want", "matching", "in_order"

_OBLIGATION = "(?:should|must|needs? to|has to|have to)"
_MID_CLAUSE = r"(?<=\w )(?<!\band )(?<!then )"
_CANONICAL_FORMS = {
    "on": "on top of|onto|on to|upon|atop",
    "in": "inside of|inside|into|in to",
    "to": "over to",
    "left": "to the left$",
    "right": "to the right$",
    "out_of": "out of",
    "beside": "next to",
    "in_front_of": "in front of",
    "then": "(?:and )?(?:then|afterwards)|(?:and |(?<=, ))(?:after that|next)",
    "first": "firstly|(?:start|begin) with",
    "last": "lastly|finally|(?:finish|end) with",
    IN_ORDER: "in (?:this|that) order",
    "two": "both of the|both the|both",
    "all": "all of the|all the",
    "pick_up": "pick up",
    "look_at": "look at",
    "look_for": "look for",
    "open": "open up",
    "close": f"shut|{_MID_CLAUSE}(?<!the )closed",
    MATCHING: "(?:that|which) match(?:es)?",
    ENSURE: "(?:make sure|ensure)(?: that)?",
    WANT: "(?:i|we) (?:want|need|would like)",
    SHOULD_GO: f"{_OBLIGATION} (?:go|end up)|goes|{_MID_CLAUSE}go",
    SHOULD_BE: f"{_OBLIGATION} be",
    IS: "are|ends? up",
}
_PHRASES = re.compile(
    "|".join(rf"\b(?P<{form}>{phrases})\b" for form, phrases in _CANONICAL_FORMS.items())
)


def canonicalize_tokens(tokens: tuple[str, ...]) -> list[str]:
    """Replaces each group of equivalent words and phrases by one token."""
    return _PHRASES.sub(lambda match: str(match.lastgroup), " ".join(tokens)).split()
