"""Errors that the user can fix. The command line prints these without a traceback."""


class PerceptionError(Exception):
    """An error whose message states the cause and the fix."""


class InputError(PerceptionError):
    """An invalid sensor message. Later messages may be valid."""
