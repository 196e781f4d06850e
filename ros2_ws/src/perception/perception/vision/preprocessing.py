"""Resizes colour images for the encoder. Normalisation is part of the network."""

import torch
from torch import Tensor
from torch.nn import functional as F

from perception.engines.cuda_stream import CudaStream
from perception.types import Observation
from perception.vision.config import EncoderConfig
from perception.vision.tokens import PreprocessedObservation


def resize_image(image: Tensor, config: EncoderConfig) -> Tensor:
    """[H, W, 3] to [1, h, w, 3], both uint8. Stretches the image and never crops it."""
    pixels = image[None].permute(0, 3, 1, 2)
    size = (config.height, config.width)
    if image.is_cuda:  # only the CPU has a uint8 kernel
        resized = (
            F.interpolate(pixels.float(), size, mode="bilinear", antialias=True).round().byte()
        )
    else:
        resized = F.interpolate(pixels, size, mode="bilinear", antialias=True)
    return resized.permute(0, 2, 3, 1)


class ImagePreprocessor:
    def __init__(self, config: EncoderConfig, camera_count: int, device: torch.device) -> None:
        self._config = config
        self.streams = [CudaStream(device) for _ in range(camera_count)]

    def __call__(self, observation: Observation) -> PreprocessedObservation:
        images: list[Tensor] = []
        for stream, frame in zip(self.streams, observation.frames, strict=True):
            with stream.activate():
                resized = stream.run(
                    self._resize_to_tuple, stream.upload_array("color", frame.color)
                )
            images += stream.join_main(*resized)
        return PreprocessedObservation(
            observation.stamp_ns, observation.hand, observation.frames, torch.cat(images)
        )

    def _resize_to_tuple(self, image: Tensor) -> tuple[Tensor]:
        return (resize_image(image, self._config),)
