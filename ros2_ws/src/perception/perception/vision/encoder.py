"""Computes patch features from preprocessed images, and updates the memory bank."""

from functools import lru_cache

import torch
from torch.nn import functional as F

from perception.engines.network import Network, Tensors
from perception.engines.runtime import Runtime
from perception.vision.backbone import load_backbone
from perception.vision.config import EncoderConfig, MemoryConfig
from perception.vision.memory_bank import MemoryBank
from perception.vision.preprocessing import ImagePreprocessor
from perception.vision.samples import load_sample_observations
from perception.vision.tokens import EncodedObservation, PreprocessedObservation, Tokens
from perception.vision.unprojection import DepthUnprojector

_CPU = torch.device("cpu")
_MIN_MEAN_COSINE, _MIN_TOKEN_COSINE = 0.99, 0.8  # similarity to the fp32 features, per image
_DESCRIPTOR_STRIDE = 32  # a few channels per patch distinguish frames, even after small motions


@lru_cache(maxsize=1)  # other networks' samples are computed from its reference outputs
def build_encoder_network(config: EncoderConfig, camera_count: int) -> Network:
    preprocessor = ImagePreprocessor(config, camera_count, _CPU)
    samples: list[Tensors] = [
        (preprocessor(observation).images,)
        for observation in load_sample_observations(camera_count)
    ]
    return Network(
        "encoder", load_backbone(config)[0], samples, _check_parity, is_compute_bound=True
    )


def compute_sample_features(
    config: EncoderConfig, memory: MemoryConfig, camera_count: int
) -> list[EncodedObservation]:
    """Returns the fp32 reference features of the sample observations."""
    encoder, bank, encoded = (
        build_encoder_network(config, camera_count),
        MemoryBank(memory, _CPU),
        [],
    )
    for observation, (images,), (features, *_) in zip(
        load_sample_observations(camera_count),
        encoder.sample_inputs,
        encoder.reference_outputs,
        strict=True,
    ):
        selection = bank.update(observation.stamp_ns, features)
        encoded.append(
            EncodedObservation(
                observation.stamp_ns,
                observation.hand,
                observation.frames,
                images,
                features,
                selection,
            )
        )
    return encoded


def compute_sample_tokens(
    config: EncoderConfig, memory: MemoryConfig, camera_count: int
) -> list[Tokens]:
    return list(
        map(
            DepthUnprojector(config, camera_count, _CPU),
            compute_sample_features(config, memory, camera_count),
        )
    )


def _check_parity(outputs: Tensors, reference: Tensors) -> str | None:
    pairs = zip(outputs, reference, strict=True)
    cosines = [F.cosine_similarity(*pair, dim=-1).view(len(outputs[0]), -1) for pair in pairs]
    mean = min(float(cosine.mean(1).min()) for cosine in cosines)
    minimum = min(float(cosine.min()) for cosine in cosines)
    if mean >= _MIN_MEAN_COSINE and minimum >= _MIN_TOKEN_COSINE:
        return None
    return f"token cosine similarity has mean {mean:.3f} and minimum {minimum:.3f}"


class ImageEncoder:
    def __init__(
        self, config: EncoderConfig, memory: MemoryConfig, camera_count: int, runtime: Runtime
    ) -> None:
        self.engine = runtime.load(build_encoder_network(config, camera_count))
        self.memory_bank = MemoryBank(memory, runtime.device)

    def __call__(self, preprocessed: PreprocessedObservation) -> EncodedObservation:
        features, *class_token = self.engine(preprocessed.images)
        descriptor = (
            class_token[0] if class_token else features[..., ::_DESCRIPTOR_STRIDE].flatten(1)
        )
        memory = self.memory_bank.update(preprocessed.stamp_ns, descriptor)
        return EncodedObservation(
            preprocessed.stamp_ns,
            preprocessed.hand,
            preprocessed.views,
            preprocessed.images,
            features,
            memory,
        )
