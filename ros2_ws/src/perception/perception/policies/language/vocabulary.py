"""The words that a model has learnt, and which of them co-occur."""

import re
from collections import Counter
from typing import TypeAlias

Vocabulary: TypeAlias = dict[str, str]
"""Each word, and the common words that have shared a sentence with it."""

_COMMON = 0.1  # of the sentences


def split_words(instruction: str) -> list[str]:
    return re.findall(r"\w+", instruction.casefold())


def build_vocabulary(instructions: list[str]) -> Vocabulary:
    sentences = [set(split_words(text)) for text in instructions]
    counts = Counter(word for words in sentences for word in words)
    common = {word for word, count in counts.items() if count >= _COMMON * len(sentences)}
    return {
        word: " ".join(sorted(common & {w for words in sentences if word in words for w in words}))
        for word in sorted(counts)
    }
