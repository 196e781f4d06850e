"""Signal handling for a clean shutdown."""

import ctypes
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

_PR_SET_PDEATHSIG = 1
_TERMINATION_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def set_parent_death_signal() -> None:
    """Have the kernel send this process SIGTERM when its parent dies, however that happens."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


@contextmanager
def block_sigint() -> Iterator[None]:
    """Block SIGINT in this thread, and in the processes that it starts meanwhile."""
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


@contextmanager
def exit_on_signals() -> Iterator[None]:
    """Exit at once, with status 0, on a termination signal. A nested `DeferredSignals` wins.

    A KeyboardInterrupt would not do: an extension module's import may turn it into another error.
    """

    def exit_process(*_: object) -> None:
        os._exit(0)

    previous_handlers = {
        number: signal.signal(number, exit_process) for number in _TERMINATION_SIGNALS
    }
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            if signal.getsignal(number) is exit_process:
                signal.signal(number, handler)


class DeferredSignals:
    """Defers termination signals to `raise_if_interrupted`, so they never interrupt clean-up."""

    def __enter__(self) -> Self:
        self._is_interrupted = False
        self._previous_handlers = {
            number: signal.signal(number, self._on_signal) for number in _TERMINATION_SIGNALS
        }
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous_handlers.items():
            # A terminal and a supervisor both send the signal, and the second comes later.
            signal.signal(number, signal.SIG_IGN if self._is_interrupted else handler)

    def raise_if_interrupted(self) -> None:
        if self._is_interrupted:
            raise KeyboardInterrupt

    def _on_signal(self, *_: object) -> None:
        self._is_interrupted = True
