"""Maps an instruction to the training sentence that means the same, or refuses it."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from heapq import nlargest
from itertools import islice, pairwise
from typing import NamedTuple

from perception.errors import PerceptionError
from perception.policies.language import lexicon
from perception.policies.language.grammar import (
    DIRECTION,
    OBJECT,
    OWNER_SUFFIX,
    UNPARSED,
    VERB,
    SemanticFrame,
    parse_frame,
)
from perception.policies.language.normalization import Command, extract_command, validate_text
from perception.policies.language.templates import TemplateIndex, replace_word
from perception.policies.language.vocabulary import split_words

_SUGGESTION_COUNT = 3
_MAX_COMPARISONS = 6  # calls of `is_same_task` for one instruction, which bound its latency
_MAX_QUOTED = 200  # characters of a refused instruction


class Match(NamedTuple):
    task: str  # what the instruction was read as, to show to the user
    sentence: str  # the same as worded in training, to give to the policy


class UnknownInstructionError(PerceptionError):
    """The text is well-formed, but means no trained task."""


class _Paraphrase(NamedTuple):
    """An instruction means `frame`, provided that the two `premises` are one task."""

    frame: SemanticFrame
    premises: tuple[SemanticFrame, SemanticFrame]


class InstructionMatcher:
    """Accepts a sentence only if its semantic frame is one that training covered."""

    def __init__(
        self, sentences: Iterable[str], is_same_task: Callable[[str, str], bool] | None = None
    ) -> None:
        """
        Args:
            sentences: The instruction of each training demonstration, with repeats.
            is_same_task: Compares two of `sentences`. With it, words that training used for one
                task can stand for each other.
        """
        counts = Counter(sentences)
        self._is_same_task = is_same_task
        self._commands = {sentence: extract_command(sentence) for sentence in counts}
        self._verbatim = {_make_verbatim_key(sentence): sentence for sentence in counts}
        self._by_words = {x.words: sentence for sentence, x in self._commands.items() if x.words}
        self.vocabulary = {word for words in self._by_words for word in words}
        self._verb_forms = self.vocabulary | lexicon.MOVE_VERBS | lexicon.GRASP_VERBS | {"pick"}
        self._nominals = {
            word
            for words in self._by_words
            for article, word in pairwise(words)
            if article == "the"
        }
        self._sentences: dict[SemanticFrame, list[str]] = defaultdict(list)
        frame_counts = Counter[SemanticFrame]()
        for sentence, command in self._commands.items():
            if command.words:
                frame = parse_frame(command.tokens, self._nominals)
                self._sentences[frame].append(sentence)
                frame_counts[frame] += counts[sentence]
        self._templates = TemplateIndex(frame_counts)

    def match_instruction(self, text: str) -> Match:
        """Raises PerceptionError, with the reason and the nearest training sentences."""
        validate_text(text)
        command = extract_command(text, self._verb_forms)
        sentence = self._verbatim.get(_make_verbatim_key(text))
        if sentence is None and not command.is_question:
            sentence = self._by_words.get(command.words) or self._find_paraphrase(command)
        if sentence is None:
            raise UnknownInstructionError(self._explain_refusal(text, command))
        return Match(extract_command(sentence).text or sentence, sentence)

    def _find_paraphrase(self, command: Command) -> str | None:
        frame = parse_frame(command.tokens, self._nominals)
        if (sentence := self._render_frame(frame, command)) or not self._is_same_task:
            return sentence
        for candidate, premises in islice(self._list_paraphrases(frame), _MAX_COMPARISONS):
            if self._is_same_task(*(self._sentences[x][0] for x in premises)):
                return self._render_frame(candidate, command)
        return None

    def _render_frame(self, frame: SemanticFrame, command: Command) -> str | None:
        """The training sentence nearest to `command` that, with `frame`'s nouns, has that frame."""
        options = []
        for instance in self._templates.find_instances(frame):
            changes = [(old, new) for old, new in zip(instance, frame, strict=True) if old != new]
            if all(old.role != VERB for old, _ in changes):
                mapping = {old.word: new.word for old, new in changes}
                for sentence in self._sentences[instance]:
                    words = [mapping.get(word, word) for word in self._commands[sentence].words]
                    options.append((_compute_overlap(words, command.words), sentence, mapping))
        for _, sentence, mapping in sorted(options, key=lambda x: (-x[0], len(x[2]))):
            if not mapping:
                return sentence
            rendered = "".join(mapping.get(x, x) for x in re.split(r"(\w+)", sentence.casefold()))
            if parse_frame(extract_command(rendered).tokens, self._nominals) == frame:
                return rendered
        return None

    def _list_paraphrases(self, frame: SemanticFrame) -> Iterator[_Paraphrase]:
        if frame and frame[0].role != UNPARSED:
            for paraphrase in self._list_synonym_variants(frame):
                if self._templates.find_instances(paraphrase.frame):
                    yield paraphrase
            yield from self._list_reductions(frame)

    def _list_synonym_variants(self, frame: SemanticFrame) -> Iterator[_Paraphrase]:
        """`frame` with one word replaced. Verbs and prepositions are synonyms only in some
        contexts, so they are kept, except for "to", which names no spatial relation."""
        for index, (_, role, word) in enumerate(frame):
            if role == VERB or (role.startswith(DIRECTION) and word != "to"):
                continue
            for words, pairs in self._templates.minimal_pairs.items():
                if word in words:
                    other = words[0] if word == words[1] else words[1]
                    if word == "to" or self._templates.is_attested(frame, index):
                        yield _Paraphrase(replace_word(frame, index, other), pairs[0])
                    # "X of Y" is X, if training mostly named the task by X and sometimes by Y.
                    usual = max(pairs[0], key=lambda x: len(self._sentences[x]))
                    if (
                        role == OBJECT + OWNER_SUFFIX
                        and frame[index - 1] in usual
                        and frame[index - 1].word == other
                    ):
                        yield _Paraphrase(frame[:index] + frame[index + 1 :], pairs[0])

    def _list_reductions(self, frame: SemanticFrame) -> Iterator[_Paraphrase]:
        """Training frames to which `frame` adds only details of one other training frame."""
        slots = set(frame)
        if len(slots) < len(frame):
            return
        bases = [base for base in self._sentences if slots > set(base)]
        for base in sorted(bases, key=len, reverse=True):
            nouns = {slot for slot in base if slot.role not in (VERB, DIRECTION)}
            required = (slots - set(base)) | nouns
            others = [other for other in self._sentences if required.issubset(other)]
            for other in nlargest(_MAX_COMPARISONS, others, key=lambda x: len(slots & set(x))):
                yield _Paraphrase(base, (base, other))

    def _explain_refusal(self, text: str, command: Command) -> str:
        quoted = repr(text[:_MAX_QUOTED])
        unknown = [
            word[:40] for word in dict.fromkeys(command.words) if word not in self.vocabulary
        ]
        if not text.strip():
            reason = "there is no instruction"
        elif command.is_question:
            reason = f"{quoted} is a question, not a command"
        elif unknown:
            reason = f"this model never learnt {', '.join(map(repr, unknown[:5]))} in {quoted}"
        else:
            reason = f"{quoted} is not a task that this model learnt"
        nearest = nlargest(
            _SUGGESTION_COUNT, self._by_words, key=lambda x: _compute_overlap(x, command.words)
        )
        if not nearest:
            return f"{reason}; it knows one task, which has no instruction"
        listed = ", ".join(repr(self._commands[self._by_words[x]].text) for x in nearest)
        return f"{reason}; the nearest known instructions are {listed}"


def _make_verbatim_key(text: str) -> tuple[str, ...]:
    return (*split_words(text), *sorted(set(re.findall(r"[^\w\s,.;:!]", text))))


def _compute_overlap(first: Iterable[str], second: Iterable[str]) -> float:
    """The Jaccard index of two sets of words."""
    first_set, second_set = set(first), set(second)
    return len(first_set & second_set) / (len(first_set | second_set) or 1)
