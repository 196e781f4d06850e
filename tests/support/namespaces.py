"""Commands in a network namespace of their own, from which nothing leaves the machine."""

import os
import shutil
import subprocess
import sys

import pytest

from support.data import ROOT

_UNSHARE_COMMAND = ["unshare", "--net", "--map-root-user"]


def has_namespaces():
    return (
        shutil.which("unshare")
        and shutil.which("ip")
        and not subprocess.call([*_UNSHARE_COMMAND, "true"])
    )


def build_isolated_command(*command):
    """`command` in a new network namespace that has only loopback."""
    if not has_namespaces():
        pytest.skip("there are no network namespaces here, or no `ip`")
    return [
        *_UNSHARE_COMMAND,
        "sh",
        "-c",
        'ip link set lo up && exec "$@"',
        "sh",
        *map(str, command),
    ]


def get_clean_environment():
    """os.environ without the DDS settings of earlier sessions, and with `support` importable."""
    environment = {
        k: v for k, v in os.environ.items() if not k.startswith(("FASTRTPS", "ROS_AUTO"))
    }
    paths = [str(ROOT / "tests"), *filter(None, [environment.get("PYTHONPATH")])]
    return environment | {"PYTHONPATH": os.pathsep.join(paths)}


def run_isolated_script(script, *arguments):
    command = build_isolated_command(sys.executable, ROOT / "tests/support" / script, *arguments)
    return subprocess.check_output(command, env=get_clean_environment(), text=True)
