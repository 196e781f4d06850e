"""Sensor errors that are not specific to one message."""

from perception.errors import InputError


class ConfigurationError(InputError):
    """The inputs contradict each other. Live nodes report it, and a bag is rejected."""
