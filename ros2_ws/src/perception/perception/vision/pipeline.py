"""The vision stages in sequence, for callers outside the ROS 2 nodes."""

from perception.engines.runtime import Runtime
from perception.types import Observation
from perception.vision.config import EncoderConfig, MemoryConfig
from perception.vision.encoder import ImageEncoder
from perception.vision.preprocessing import ImagePreprocessor
from perception.vision.tokens import Tokens
from perception.vision.unprojection import DepthUnprojector


class VisionPipeline:
    def __init__(
        self, config: EncoderConfig, memory: MemoryConfig, camera_count: int, runtime: Runtime
    ) -> None:
        self.device = runtime.device
        self.preprocessor = ImagePreprocessor(config, camera_count, runtime.device)
        self.encoder = ImageEncoder(config, memory, camera_count, runtime)
        self.unprojector = DepthUnprojector(config, camera_count, runtime.device)

    def __call__(self, observation: Observation) -> Tokens:
        return self.unprojector(self.encoder(self.preprocessor(observation)))

    def reset(self) -> None:
        self.encoder.memory_bank.clear()
