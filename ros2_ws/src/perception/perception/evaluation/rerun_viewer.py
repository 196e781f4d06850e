"""Starts the Rerun viewer on loopback, with its usage analytics off."""

import os
import socket
import subprocess
from importlib.resources import files

from perception.errors import PerceptionError
from perception.utils.files import get_cache_directory
from perception.utils.signals import set_parent_death_signal


def start_viewer() -> tuple["subprocess.Popen[bytes]", str]:
    """Returns the process, and the URL to which a recording connects."""
    # The `rerun` command is a wrapper, which would leave this running when it is terminated.
    executable = str(files("rerun_cli") / "rerun")
    # The opt-out is a file. A directory of its own leaves the user's Rerun settings as they are.
    environment = os.environ | {"XDG_CONFIG_HOME": str(get_cache_directory("rerun"))}
    opt_out = subprocess.run(
        [executable, "analytics", "disable"], env=environment, capture_output=True, text=True
    )
    if opt_out.returncode:
        raise PerceptionError(f"Cannot disable Rerun's analytics: {opt_out.stderr.strip()}")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = ["--bind=127.0.0.1", f"--port={port}", "--memory-limit=2GB", "--hide-welcome-screen"]
    process = subprocess.Popen(
        [executable, *options],
        env=environment,
        stdin=subprocess.DEVNULL,
        preexec_fn=set_parent_death_signal,
    )
    return process, f"rerun+http://127.0.0.1:{port}/proxy"
