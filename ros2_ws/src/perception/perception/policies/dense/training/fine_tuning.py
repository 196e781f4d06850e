"""`train policy --from`: where a dense network starts, and what it keeps of that model."""

import logging
from dataclasses import replace

import torch

from perception.errors import PerceptionError
from perception.policies.dense.config import DenseConfig
from perception.policies.dense.model import DenseModel
from perception.policies.dense.network import DenseNetwork
from perception.policies.language.config import LanguageConfig
from perception.policies.language.sentence_encoder import SentenceEncoder
from perception.policies.language.vocabulary import split_words
from perception.policies.training_data import TrainingData

_log = logging.getLogger(__name__)


def inherit_settings(data: TrainingData, initial: DenseConfig) -> TrainingData:
    """Episodes without an instruction get that of `initial`, whose tool offset they must have."""
    if (tool := tuple(data.config_fields["tool"])) != initial.tool:
        raise PerceptionError(
            f"These bags have `tool.offset` {tool}, but the model of --from has {initial.tool}."
        )
    if any(split_words(data.get_instruction(x)) for x in data.training + data.validation):
        return data
    if initial.default_instruction is None:
        raise PerceptionError(
            "These bags have no instruction, and the model of --from has several tasks. "
            "Name theirs with --instruction."
        )
    return replace(data, instruction_override=initial.default_instruction)


def copy_weights(network: DenseNetwork, language: LanguageConfig, initial: DenseModel) -> None:
    """Initialises `network`, whose instructions are those of `language`."""
    weights = initial.network.state_dict()
    network.load_state_dict({name: weights[name] for name in network.state_dict()})
    if language.only_example and language.example and not initial.config.language.only_example:
        tokens = SentenceEncoder(initial.config.language)([language.example])
        with torch.no_grad():
            network.example_embedding.copy_(initial.network.instruction_encoder(tokens))


def keep_other_tasks(model: DenseModel, initial: DenseModel) -> DenseModel:
    """Adds to `model` each generation of `initial` that has an instruction that no later one has.

    Fine-tuning degrades the tasks that it has no data for, so those keep their own weights.
    """
    generations, known = [model], _list_instructions(model)
    for generation in initial.list_generations():
        if others := _list_instructions(generation) - known - {()}:
            _log.info(
                "These bags lack %d of the model's instructions, such as %r. "
                "Those keep their earlier weights.",
                *(len(others), " ".join(min(others))),
            )
            generations.append(generation)
            known |= others
    base: DenseModel | None = None
    for generation in reversed(generations):
        generation.network.base = base.network if base else None
        config = generation.config.model_copy(update={"base": base.config if base else None})
        base = DenseModel(config, generation.network)
    assert base
    return base


def _list_instructions(model: DenseModel) -> set[tuple[str, ...]]:
    return {tuple(split_words(x)) for x in model.config.language.sentences}
