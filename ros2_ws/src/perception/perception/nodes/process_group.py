"""Starts the stack's processes, and terminates all of them on exit."""

import logging
import subprocess
import sys
import time
from typing import Self

from perception.errors import PerceptionError
from perception.nodes.shared_memory import remove_abandoned_files
from perception.utils.signals import set_parent_death_signal

_log = logging.getLogger(__name__)

_BRAKING_TIME = 1.0  # seconds that the supervisor gets to stop the arm and report the reason
_TERMINATION_TIMEOUT = 8.0  # seconds for a process to exit after SIGTERM


class ProcessGroup:
    def __init__(self, processes: dict[str, list[str]], quiet: bool = False) -> None:
        level = ["--ros-args", "--log-level", "error"] if quiet else []
        self.children = {
            name: subprocess.Popen(
                [sys.executable, "-P", "-m", "perception", *arguments, *level],
                stdin=subprocess.DEVNULL,
                preexec_fn=set_parent_death_signal,
            )
            for name, arguments in processes.items()
        }

    def check_processes(self) -> None:
        for name, child in self.children.items():
            if child.poll() is not None:
                time.sleep(_BRAKING_TIME)
                raise PerceptionError(f"The {name} process ended with status {child.returncode}.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for child in self.children.values():
            child.terminate()
        for name, child in self.children.items():
            try:
                child.wait(_TERMINATION_TIMEOUT)
            except subprocess.TimeoutExpired:
                _log.warning("The %s process did not exit after SIGTERM, and is killed.", name)
                child.kill()
                child.wait()
        remove_abandoned_files()
