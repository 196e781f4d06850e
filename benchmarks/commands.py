"""Each command as a user runs it, on a small input and on a large one, with the engines built."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import psutil
from huggingface_hub.constants import HF_HOME

from benchmarks.scenes import INSTRUCTION
from benchmarks.tables import print_table
from perception.config.rig import load_rig
from perception.ros_io.bags.writer import BagWriter
from perception.sim import drivers
from perception.sim.tasks import PlaceTask
from perception.types import SECOND
from perception.utils.files import get_cache_directory

_EXAMPLE = Path(__file__).parents[1] / "examples/frames_to_actions.py"


def measure_command(command, **popen_options):
    """Returns the wall time in seconds and the largest peak RSS of any process in MB."""
    with tempfile.TemporaryFile("w+") as log:
        start, peak_rss_mb = time.monotonic(), 0
        process = subprocess.Popen(
            [sys.executable, *map(str, command)], stdout=log, stderr=log, **popen_options
        )
        while True:
            with suppress(psutil.Error):
                processes = [parent := psutil.Process(process.pid), *parent.children()]
                peak_rss_mb = max(
                    peak_rss_mb, *(child.memory_info().rss >> 20 for child in processes)
                )
            with suppress(subprocess.TimeoutExpired):
                if process.wait(0.02 + (time.monotonic() - start) / 100):
                    log.seek(0)
                    raise RuntimeError(log.read()[-2000:])
                return time.monotonic() - start, peak_rss_mb


def _write_raw_bag(path, frame_count):
    rig = load_rig()
    world = PlaceTask(rig, 400_000, SECOND).world
    with BagWriter(path, rig) as bag:
        bag.write_message(drivers.make_instruction_message(INSTRUCTION, rig, SECOND))
        for index in range(frame_count):
            world.step_until(SECOND + index * SECOND // 30)
            for message in (
                drivers.make_joint_state_message(world, rig),
                *drivers.capture_camera_messages(world, rig),
            ):
                bag.write_message(message)
    world.close()


def _generate_cases(directory):
    """Yields the row label, the input size and the command's arguments."""
    for arguments in ("--help", "up --describe", "build", "doctor"):
        yield arguments, "", arguments
    for n in (5, 500):
        yield (
            "collect",
            f"{n} episodes",
            f"collect --episodes {n} --seed 410000 --rate 2 --out bags{n}",
        )
    for name in (
        "train policy --architecture waypoint, caching features",
        "train policy --architecture waypoint",
        "train policy, caching features",
        "train policy",
        "train planner",
        "pretrain hop",
        "pretrain tobo",
    ):
        command = name.split(",")[0]
        for n in (5, 500):
            yield (
                name,
                f"{n} bags",
                f"{command} bags{n} --steps 20 --out {command.split()[1]} --overwrite",
            )
    for n in (10, 100):
        yield "eval", f"{n} episodes", f"eval --episodes {n} --seed 420000 --out scores"
    for n in (5, 500):
        yield "replay", f"{n} bags", f"replay bags{n} --out report"
    for n in (90, 900):
        _write_raw_bag(directory / f"raw{n}", n)
        yield "replay --tokens", f"{n} frames", f"replay raw{n} --tokens --out report"
    cv2.imwrite(directory / "mask.png", np.pad(np.ones((80, 80), "u1"), ((200,), (280,))))
    for n in (1, 30, 300):  # the first may have to build its engine
        _write_raw_bag(directory / f"raw{n}", n)
        yield "track", f"{n} frames", f"track raw{n} --mask mask.png --out tracked{n}"


def benchmark_commands():
    with tempfile.TemporaryDirectory() as temporary_directory:
        # Engines and encoders come from the user's caches. All other caches are temporary.
        (cache_directory := Path(temporary_directory, "perception")).mkdir()
        (cache_directory / "engines").symlink_to(get_cache_directory("engines"))
        environment = os.environ | {"XDG_CACHE_HOME": temporary_directory, "HF_HOME": HF_HOME}
        run = partial(measure_command, cwd=temporary_directory, env=environment)
        rows = [["the Python API's example", "", *run([_EXAMPLE])]]
        for name, size, arguments in _generate_cases(Path(temporary_directory)):
            rows.append([name, size, *run(["-m", "perception", *arguments.split()])])
            print(*rows[-1], file=sys.stderr, flush=True)
    print_table("Commands", ["", "Input", "Seconds", "Peak memory, MB"], rows)
