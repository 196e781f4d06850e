"""The language section of a policy's `model.json`."""

from pydantic import Field

from perception.config.parsing import ConfigSection
from perception.policies.language.vocabulary import Vocabulary, build_vocabulary, split_words


class LanguageConfig(ConfigSection):
    encoder: str = "sentence-transformers/all-MiniLM-L6-v2"  # a Hugging Face name or a directory
    digest: str | None = None  # of the weights that a model was trained on
    channels: int = Field(default=384, gt=0)
    vocabulary: Vocabulary = Field(default_factory=dict)  # of the demonstrations' instructions
    example: str = ""  # one of those instructions
    only_example: bool = True  # whether they were all that one, which is then the default
    # The instruction of each demonstration, unless `only_example`. Older models lack them.
    instructions: tuple[str, ...] = ()

    @property
    def sentences(self) -> list[str]:
        return [self.example, *self.instructions]


def build_language_config(
    instructions: list[str], base: LanguageConfig | None = None
) -> LanguageConfig:
    """From each training episode's instruction. Only the sentence encoder of `base` is kept,
    since a fine-tuned model forgets the tasks that it is no longer trained on."""
    is_single = all(split_words(text) == split_words(instructions[0]) for text in instructions)
    fields = {
        "vocabulary": build_vocabulary(instructions),
        "example": instructions[0],
        "only_example": is_single,
        "instructions": () if is_single else tuple(instructions),
    }
    return (base or LanguageConfig()).model_copy(update=fields)
