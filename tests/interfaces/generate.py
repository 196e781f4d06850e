"""Message types that the ROS 2 wheels lack. `make test` runs this ahead, beside the linters."""

import os
import re
import subprocess
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[2]


def generated():
    """An environment with the packages beside this file, generated unless they are installed."""
    if all(map(find_spec, ("tf2_msgs", "franka_msgs", "control_msgs"))):
        return dict(os.environ)
    prefix, out = Path(sys.prefix), ROOT / "build/interfaces"
    # The wheels' CMake files name the include folders of the machine that built them.
    for file in prefix.glob("share/*/cmake/*generator_py*.cmake"):
        text = re.sub(r'/opt/python/[^";]*/numpy/_core/include', np.get_include(), file.read_text())
        if "/opt/python/" in file.read_text():
            file.write_text(re.sub(r'/opt/python/[^";]*', sysconfig.get_path("include"), text))

    def extended(**paths):
        old = {name: [os.environ[name]] if os.environ.get(name) else [] for name in paths}
        return os.environ | {
            name: ":".join([str(path), *old[name]]) for name, path in paths.items()
        }

    command = [sys.executable, "-m", "colcon", "--log-base", os.devnull, "build", "--merge-install"]
    command += ["--base-paths", ROOT / "tests/interfaces", "--build-base", out / "build"]
    command += ["--install-base", out / "install", "--cmake-args", "-DBUILD_TESTING=OFF"]
    tools = extended(PATH=prefix / "bin", AMENT_PREFIX_PATH=prefix, CMAKE_PREFIX_PATH=prefix)
    subprocess.run([*command, f"-DPython3_EXECUTABLE={sys.executable}"], env=tools, check=True)
    return extended(
        PYTHONPATH=next(out.glob("install/lib/python*/site-packages")),
        LD_LIBRARY_PATH=out / "install/lib",
        AMENT_PREFIX_PATH=out / "install",
    )


if __name__ == "__main__":
    generated()
