"""Layer sizes of the shared modules. Importing this module does not load PyTorch."""

from pydantic import PositiveInt

from perception.config.parsing import ConfigSection


class PointEncoderConfig(ConfigSection):
    patch_channels: PositiveInt = 64
    point_channels: PositiveInt = 16
    hidden_channels: PositiveInt = 16  # of each point, between the two convolutions
    mixer_count: PositiveInt = 2
