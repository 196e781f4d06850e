"""Generalizes from the training frames to combinations of their words that they only sampled.

A model that was shown 200 random pairs of five colours and six nouns knows every pair. One that
was shown "pour the water into the bowl" and "pour the rice into the cup" knows only those two.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from itertools import combinations

from perception.policies.language.grammar import DIRECTION, UNPARSED, VERB, SemanticFrame

_MIN_CONTEXTS = 2  # distinct frames with a word, below which it is not recombined
_MIN_FRAMES = 10  # distinct ones, below which a template does not generalize
_SIGNIFICANT_COUNT = 5  # an expected count at which an observed count of 0 is not chance (p < 0.01)


def replace_word(frame: SemanticFrame, index: int, word: str) -> SemanticFrame:
    return (*frame[:index], frame[index]._replace(word=word), *frame[index + 1 :])


class TemplateIndex:
    """A template is a frame with its verbs blanked and its other words replaced by their class."""

    def __init__(self, frame_counts: Mapping[SemanticFrame, int]) -> None:
        """`frame_counts` has the number of demonstrations of each frame."""
        self._frame_counts = frame_counts
        self._context_counts = Counter(word for x in frame_counts for word in {s.word for s in x})
        # For two words, the pairs of frames that differ in nothing else.
        self.minimal_pairs = _find_minimal_pairs(list(frame_counts))
        self._classes: dict[str, frozenset[str]] = {}
        verbless_frames = list(dict.fromkeys(map(_blank_verbs, frame_counts)))
        for words, pairs in _find_minimal_pairs(verbless_frames).items():
            roles = [a.role for a, b in zip(*pairs[0], strict=True) if a != b]
            if not any(role.startswith(DIRECTION) for role in roles):
                merged = self._get_class(words[0]) | self._get_class(words[1])
                self._classes |= dict.fromkeys(merged, merged)
        self._templates: dict[SemanticFrame, list[SemanticFrame]] = defaultdict(list)
        for frame in frame_counts:
            self._templates[self._make_template(frame)].append(frame)

    def find_instances(self, frame: SemanticFrame) -> list[SemanticFrame]:
        """The training frames of which `frame` is a recombination. Empty if it is untrained."""
        instances = self._templates.get(self._make_template(frame), [])
        if self._is_recombination(frame, instances):
            return instances
        return [frame] if frame in self._frame_counts else []

    def is_attested(self, frame: SemanticFrame, index: int) -> bool:
        """Whether any training frame of `frame`'s template has the same word at `index`."""
        instances = self._templates.get(self._make_template(frame), [])
        return any(instance[index] == frame[index] for instance in instances)

    def _is_recombination(self, frame: SemanticFrame, instances: list[SemanticFrame]) -> bool:
        counts = [self._frame_counts[instance] for instance in instances]
        # Good-Turing: if every combination was repeated, the missing ones were left out on purpose.
        if len(instances) < _MIN_FRAMES or min(counts) > 1:
            return False
        rows = [x for x, count in zip(instances, counts, strict=True) for _ in range(count)]
        matches = [
            {row_index for row_index, row in enumerate(rows) if row[index] == slot}
            for index, slot in enumerate(frame)
        ]
        for index, slot in enumerate(frame):
            observed = Counter(instance[index].word for instance in instances)
            if self._context_counts[slot.word] < _MIN_CONTEXTS:
                return False
            # A slot that took most words of a class may have missed the others by chance.
            class_size = len(self._get_class(slot.word))
            is_varied = len(observed) > max(2, class_size / 2)
            is_undersampled = is_varied and len(rows) / class_size < _SIGNIFICANT_COUNT
            if not (observed[slot.word] or is_undersampled):
                return False
        for first, second in combinations(range(len(frame)), 2):
            expected_count = len(matches[first]) * len(matches[second]) / len(rows)
            if expected_count >= _SIGNIFICANT_COUNT and not matches[first] & matches[second]:
                return False
            is_repeated = frame[first].word == frame[second].word
            if is_repeated and all(x[first].word != x[second].word for x in instances):
                return False
        return True

    def _get_class(self, word: str) -> frozenset[str]:
        return self._classes.get(word) or frozenset([word])

    def _make_template(self, frame: SemanticFrame) -> SemanticFrame:
        return tuple(x._replace(word=min(self._get_class(x.word))) for x in _blank_verbs(frame))


def _blank_verbs(frame: SemanticFrame) -> SemanticFrame:
    return tuple(slot._replace(word="") if slot.role == VERB else slot for slot in frame)


def _find_minimal_pairs(
    frames: list[SemanticFrame],
) -> dict[tuple[str, str], list[tuple[SemanticFrame, SemanticFrame]]]:
    contexts: dict[SemanticFrame, dict[str, SemanticFrame]] = defaultdict(dict)
    for frame in frames:
        for index, slot in enumerate(frame):
            if slot.role not in (VERB, UNPARSED):
                contexts[replace_word(frame, index, "")][slot.word] = frame
    pairs = defaultdict(list)
    for fillers in contexts.values():
        for first, second in combinations(sorted(fillers), 2):
            if first.endswith("s") == second.endswith("s"):  # a plural is another task
                pairs[first, second].append((fillers[first], fillers[second]))
    return dict(pairs)
