"""Validates an instruction's text, and removes what only makes it polite."""

import re
from collections.abc import Collection
from typing import NamedTuple

from perception.errors import PerceptionError

MAX_CHARACTERS = 1000

_MODAL = "(?:can|could|would|will|might)"
_THANKS = (
    "(?:(?:many )?thanks|thank you|thankyou|thx|ty|ta|cheers)"
    "(?: a (?:lot|million|bunch|ton|bundle)| so much| very much| ever so much)?(?: in advance)?"
    "(?: for (?:your|the) help| for helping| again)?"
)
_ADDRESS = "(?:(?:my |dear |my dear )?(?:robot|friend)|buddy|mate|pal|sir)"
_COURTESY_CLAUSE = (
    "if (?:you|ya) (?:do not|would not) mind(?: terribly)?|if you would be so (?:kind|good)"
    "|if you (?:can|could|would|will|please|are able(?: to)?)|if (?:at all )?possible"
    "|if (?:it|that) is (?:ok|okay|alright|all right|fine|possible)(?: with you)?"
    "|if (?:it|that) is (?:no|not|not too much|not too much of a) (?:trouble|bother|problem)"
    "|(?:when|whenever|if|once|as soon as) you (?:are (?:ready|free)|can|have time"
    "|(?:have|get|have got) (?:a|the) (?:moment|chance|minute|second|sec|time))"
    "|when(?:ever)? (?:ready|possible|convenient)|at your (?:earliest )?convenience"
)
_BEFORE_VERB = r"(?= (?!the |an? |it )\S+ \w)"  # "try the switch" has no request phrase
_DEGREE = "(?:(?:really|very|so|most|much|greatly|super) )*"
_APPRECIATION = (
    f"(?:it|that) (?:would|will) {_DEGREE}(?:help(?: me)?(?: a lot)?|be {_DEGREE}(?:great|nice|good"
    "|lovely|helpful|wonderful|awesome|perfect|fantastic|kind|appreciated|a (?:big|great) help))"
    f"|(?:i|we) (?:(?:would|will) )?{_DEGREE}(?:appreciate (?:it|that|your help)|love it|like it)"
    f"|(?:i|we) (?:would be|will be|am|are) {_DEGREE}(?:grateful|glad|happy|thankful|obliged)"
    f"|{_DEGREE}(?:appreciated|appreciate it|obliged)"
)
# These make a question a request.
_REQUEST_PREFIX = (
    f"(?:{_MODAL}|will not) (?:you|u|we)(?: be (?:able|willing|happy) to| like to| care to)?"
    f"|(?:do you (?:think|suppose|reckon)|i (?:wonder|wondered|(?:was|am) wondering) (?:if|whether)"
    f"|i (?:hope|(?:was|am) hoping)(?: that)?|maybe|perhaps|think) you {_MODAL}(?: be able to)?"
    f"|(?:is there )?any (?:chance|way) (?:that )?you {_MODAL}|are you (?:able|willing) to"
    "|(?:would it be|is it) (?:possible|ok|okay|alright|too much trouble|too much to ask)"
    "(?: for you| to ask you| you)? to"
    "|(?:may|can|could|might) i (?:ask|get|trouble|bother|request) (?:you to|that you)"
    "|(?:may|can|could) (?:i|we) have you"
    f"|(?:{_APPRECIATION}|i would (?:appreciate|love)) if you(?: {_MODAL})?"
    f"|(?:(?:do|would) you )?mind(?: terribly)?{_BEFORE_VERB}|how about|care to"
)
_PREFIX = re.compile(
    "(?:,|(?:hey|hi|hello)(?: there)?|greetings|good (?:morning|afternoon|evening|day)|ok|okay"
    f"|{_ADDRESS}|alright|all right|so|well|(?:right )?now|just|simply|excuse me|pardon me"
    "|sorry(?: to (?:bother|trouble|disturb) you)?(?: ,)?(?: but)?|let us|(?:it is )?time to"
    f"|(?:i|we) (?:would )?(?:just )?{_DEGREE}(?:want|need|like|love|ask) (?:for )?you to"
    "|go (?:ahead|on)(?: and| ,)"
    "|i (?:am asking|would like to ask) you to|i (?:ask|request) that you|your (?:task|job) is to"
    "|be (?:so (?:kind|good) as to|(?:kind|good) enough to|(?:so kind|a dear|kind) and)"
    "|do (?:me|us) (?:a|the) (?:\\w+ )?favou?r(?: and| of)?"
    f"|(?:help(?: me| us)?(?: out)?(?: to| by| and)?|try(?: to| and)?){_BEFORE_VERB}"
    "|(?:be sure|make sure|feel free) to|take a moment to"
    "|(?<=you )(?:possibly|maybe|perhaps)"
    f"|{_THANKS}|(?:{_COURTESY_CLAUSE})(?= ,)|(?P<request>{_REQUEST_PREFIX})|{_COURTESY_CLAUSE}) "
)
_SUFFIX = re.compile(
    f" (?:,|(?:and )?{_THANKS}(?: {_ADDRESS})?|for (?:me|us)|now|real quick|, {_ADDRESS}"
    f"|{_APPRECIATION}|{_COURTESY_CLAUSE}|(?P<request>(?:{_MODAL}|will not) (?:you|ya)))$"
)
_PLEASE = re.compile(r"(?: ,)? (?:(?<!if you )(?:pretty )?please|kindly|pls|plz)(?: ,)?(?= )")
_CONTRACTIONS = {"won't": "will not", "n't": " not", "'d": " would", "'ll": " will", "'m": " am"}
_CONTRACTIONS |= {"'re": " are", "'ve": " have", "let's": "let us", "it's": "it is"}
_CONTRACTIONS |= {"that's": "that is"}
_PUNCTUATION = frozenset(',.;:!?"“”…-–—()')


class Command(NamedTuple):
    tokens: tuple[str, ...]  # lower-case words, symbols, and "," for any punctuation
    is_question: bool  # it has a question mark, and no phrase that makes it a request

    @property
    def words(self) -> tuple[str, ...]:
        return tuple(token for token in self.tokens if token != ",")

    @property
    def text(self) -> str:
        return " ".join(self.tokens).replace(" ,", ",")


def validate_text(text: str) -> None:
    """Raises PerceptionError, in constant time for an oversized `text`."""
    if len(text) > MAX_CHARACTERS:
        raise PerceptionError(
            f"the instruction has {len(text)} characters, and the limit is {MAX_CHARACTERS}"
        )
    if re.search("[\ud800-\udfff\ufffd]", text):  # what decoders make of invalid bytes
        raise PerceptionError("the instruction is not valid UTF-8")


def extract_command(text: str, vocabulary: Collection[str] = ()) -> Command:
    """Removes greetings, request phrases and thanks from both ends of `text`.

    After a phrase such as "would you mind", gerunds become the verbs in `vocabulary`.
    """
    text = text.casefold().replace("’", "'")
    for contraction, expansion in _CONTRACTIONS.items():
        text = text.replace(contraction, expansion)
    tokens = ["," if x in _PUNCTUATION else x for x in re.findall(r"\w+|\S", text)]
    line, please_count = _PLEASE.subn("", f" {' '.join(tokens)} ")
    is_request, takes_gerund, start = please_count > 0, False, 1
    while prefix := _PREFIX.match(line, start):
        is_request |= bool(prefix["request"])
        takes_gerund |= prefix[0].endswith(("mind ", "terribly ", "about ", "by ", "of ", "try "))
        start = prefix.end()
    line = line[start - 1 :].rstrip()
    if vocabulary and "right" not in vocabulary:  # otherwise it may be a direction
        line = re.sub(r" right (?:now|away)\b", " now", line)
    while suffix := _SUFFIX.search(line):
        is_request |= bool(suffix["request"])
        line = line[: suffix.start()]
    tokens = line.split()
    if takes_gerund:
        tokens = [_find_base_form(token, vocabulary) for token in tokens]
    return Command(tuple(tokens), is_question="?" in text and not is_request)


def _find_base_form(word: str, vocabulary: Collection[str]) -> str:
    if word in vocabulary or not word.endswith("ing"):
        return word
    stem = word.removesuffix("ing")
    undoubled = stem[:-1] if stem[-1:] == stem[-2:-1] else stem
    return next((form for form in (stem, stem + "e", undoubled) if form in vocabulary), word)
