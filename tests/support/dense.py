from perception.policies.dense.config import DenseConfig
from perception.policies.language.config import LanguageConfig
from perception.vision.config import EncoderConfig, MemoryConfig

DENSE_CONFIG = DenseConfig(
    encoder=EncoderConfig(),
    channels=8,
    memory=MemoryConfig(),
    language=LanguageConfig(),
    max_width=0.08,
)
