"""Unbuffered keyboard input."""

import os
import select
import sys
import termios
import tty
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def use_cbreak_mode() -> Iterator[None]:
    settings = termios.tcgetattr(sys.stdin) if sys.stdin.isatty() else None
    if settings:
        tty.setcbreak(sys.stdin)
    try:
        yield
    finally:
        if settings:
            termios.tcsetattr(sys.stdin, termios.TCSADRAIN, settings)


def flush_keyboard_input() -> None:
    """Discard keys typed before a prompt."""
    if sys.stdin.isatty():
        termios.tcflush(sys.stdin, termios.TCIFLUSH)


def is_key_pressed() -> bool:
    return bool(select.select([sys.stdin], [], [], 0)[0])


def read_input() -> bytes:
    """All pending bytes, or none at EOF."""
    return os.read(sys.stdin.fileno(), 4096)


def read_key() -> bytes:
    """EOF reads as `q`. An escape sequence, such as an arrow key's, matches no letter."""
    key = os.read(sys.stdin.fileno(), 16 if sys.stdin.isatty() else 1).lower()
    return b"q" if key in (b"\x04", b"") else key
