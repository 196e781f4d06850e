"""Recovers training sentences for a model that stores only its `vocabulary` and `example`.

Word co-occurrence can show which words a training sentence had, but never their order. The order
must come from a known sentence with the same words, or from the model itself.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations, combinations_with_replacement

from perception.policies.language import lexicon
from perception.policies.language.grammar import OBJECT, VERB, parse_frame
from perception.policies.language.normalization import Command, extract_command
from perception.policies.language.vocabulary import Vocabulary, build_vocabulary

_IGNORED = lexicon.ARTICLES | {"please"}
_FUNCTION_WORDS = lexicon.ARTICLES | lexicon.PREPOSITIONS | {"into", "onto", "inside", "of", ","}
_MIN_MARGIN = 4.0  # logits by which a word order must beat every other, and 0
_MAX_WORDS = 10  # bounds the number of word orders, and so the latency


class CooccurrenceGraph:
    """Two words are adjacent if they shared a training sentence, and one of them is common."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._neighbours = {word: set(others.split()) for word, others in vocabulary.items()}
        self._common = {word for word, others in self._neighbours.items() if word in others}
        for word, others in vocabulary.items():
            for other in self._common.intersection(others.split()):
                self._neighbours[other].add(word)

    def recover_sentences(self, references: Sequence[str]) -> list[str]:
        """Those of `references`, another model's training sentences, that this one learnt too."""
        reference_vocabulary = build_vocabulary(list(references))
        if reference_vocabulary == self._vocabulary:
            return list(references)
        # Many wordings, all in the references' words: it was trained on a sample of their source.
        is_sample = self._common < self._vocabulary.keys() <= reference_vocabulary.keys()
        commands = [extract_command(sentence) for sentence in references]
        adjectives = _find_contrasting_modifiers(commands)
        return [
            command.text
            for command in commands
            if (self._is_clique if is_sample else self._is_sentence)(set(command.words) - _IGNORED)
            and len(adjectives.intersection(command.words)) < 2  # or their order is unknown
        ]

    def is_training_sentence(
        self, command: Command, score_sentences: Callable[[list[str]], list[float]]
    ) -> bool:
        """For a command of one clause. `score_sentences` returns the model's logits that each is
        a training sentence and not a permutation of one."""
        words, roles = command.words, _get_roles(command.words)
        if command.is_question or not roles or len(words) > _MAX_WORDS:
            return False
        if not self._is_sentence(set(words) - _IGNORED):
            return False
        repeated = {word for word, count in Counter(words).items() if count > 1}
        if repeated & (_FUNCTION_WORDS - lexicon.ARTICLES):
            return False
        alternatives = {_get_roles(order): order for order in _list_permutations(words)}
        others = [order for key, order in alternatives.items() if key and key != roles]
        own_score, *other_scores = score_sentences([" ".join(order) for order in (words, *others)])
        return own_score >= max([0, *other_scores]) + _MIN_MARGIN

    def _is_clique(self, words: set[str]) -> bool:
        return words <= self._vocabulary.keys() and all(
            words & self._common <= self._neighbours[word] for word in words
        )

    def _is_sentence(self, words: set[str]) -> bool:
        """Whether `words` is a clique with an edge that belongs to no other maximal clique."""
        return (
            words <= self._common
            and self._is_clique(words)
            and any(
                (self._neighbours[first] & self._neighbours[second]) - _IGNORED == words
                for first, second in combinations_with_replacement(words, 2)
            )
        )


def _find_contrasting_modifiers(commands: list[Command]) -> set[str]:
    """Modifiers that occur in both orders in one sentence, as in "the A X on the B X"."""
    followers: dict[str, set[str]] = defaultdict(set)
    for command in commands:
        frame = parse_frame(command.tokens, ())
        modifiers = [slot.word for slot in frame if slot.role.endswith(".modifier")]
        for first, second in combinations(modifiers, 2):
            followers[first].add(second)
    return {a for a, others in followers.items() if any(a in followers.get(b, ()) for b in others)}


def _get_roles(words: tuple[str, ...]) -> frozenset[tuple[str, str]]:
    """The words of each role, in any order. Empty unless `words` is one imperative clause."""
    frame = parse_frame(words, ())
    roles = frozenset((slot.role.removesuffix(".modifier"), slot.word) for slot in frame)
    is_imperative = words[:1] not in [(), *((word,) for word in _FUNCTION_WORDS)]
    is_clause = {VERB, OBJECT} <= {slot.role for slot in frame} and frame[0].step == 0
    return roles if is_imperative and is_clause else frozenset()


def _list_permutations(words: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """Swaps two spans of content words, or moves one content word."""
    spans = [
        (start, stop)
        for start, stop in combinations(range(len(words) + 1), 2)
        if _FUNCTION_WORDS.isdisjoint(words[start:stop])
    ]
    for (a, b), (c, d) in combinations(spans, 2):
        if b <= c:
            yield words[:a] + words[c:d] + words[b:c] + words[a:b] + words[d:]
    for index, word in enumerate(words):
        if word not in _FUNCTION_WORDS:
            rest = words[:index] + words[index + 1 :]
            yield from ((*rest[:i], word, *rest[i:]) for i in range(len(words)))
