"""Demonstrations from a scripted operator on a Joy topic, and how fast the arm brakes."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import numpy as np

from benchmarks.tables import print_table
from benchmarks.teleop_operator.gamepad import CAMERA_AZIMUTH, GAMEPAD
from benchmarks.teleop_operator.live_station import open_live_station
from benchmarks.teleop_operator.stepped_station import record_episodes
from perception.sim.expert import SimulatedTeleoperator
from perception.types import SECOND

_FIRST_SEED, _TRAINING_STEPS, _TRIAL_COUNT = 30_000, 1000, 5
_BRAKING_FRACTION, _REST_SPEED = 0.9, 0.005  # of the initial speed, and m/s


def demonstrate_task(station, seed):
    task = station.task
    station.follow_expert(
        SimulatedTeleoperator(task, seed),
        lambda: task.check_success() or task.elapsed > 2 * task.time_limit,
    )
    return task.check_success()


def measure_braking(station, deflection, is_unplugged):
    """Moves sideways, and then releases the dead-man or stops publishing, with the stick deflected.

    Returns the hand's speed in m/s, the simulated ms until it slows and until it rests, and the mm
    that it travels.
    """
    world, samples = station.task.world, []
    station.press_dead_man()
    station.axes[GAMEPAD.y.axis] = -deflection * np.sign(world.hand[1])
    station.on_step = lambda: samples.append((world.now_ns, *world.hand))
    station.wait(0.7)
    if is_unplugged:
        station.publish_state()  # the worst case: the timeout starts now
    station.is_plugged_in, station.buttons[GAMEPAD.dead_man] = not is_unplugged, is_unplugged
    station.publish_state()
    event_ns, event_position = world.now_ns, world.hand
    station.wait(1)
    station.release_controls()
    station.is_plugged_in, station.on_step = True, lambda: None
    station.wait(0.3)
    rows = np.unique([((stamp - event_ns) / SECOND, *hand) for stamp, *hand in samples], axis=0)
    times = rows[1:, 0]
    speeds = np.linalg.norm(np.diff(rows[:, 1:], axis=0), axis=1) / np.diff(rows[:, 0])
    speed = speeds[times <= 0][-1]
    onset, rest = (times[speeds >= x][-1] for x in (_BRAKING_FRACTION * speed, _REST_SPEED))
    return speed, 1000 * onset, 1000 * rest, 1000 * np.linalg.norm(world.hand - event_position)


def run_command(*arguments):
    subprocess.run([sys.executable, "-m", "perception", *map(str, arguments)], check=True)


def train_dense_policy(bag_directories, model, steps, *options):
    if not (model / "model.json").exists():
        arguments = ["--architecture", "dense", "--steps", steps, "--out", model, *options]
        run_command("train", "policy", *bag_directories, *arguments)


def evaluate_policy(model, task, episode_count):
    """Returns the count of successes, with the camera that recorded."""
    directory = model.with_name(f"{model.name}_{task.split(':')[-1]}_{episode_count}")
    if not (summary := directory / "summary.json").exists():
        arguments = ["--task", task, "--views", CAMERA_AZIMUTH, "--episodes", episode_count]
        run_command("eval", "--model", model, *arguments, "--out", directory)
    return json.loads(summary.read_text())["successes"]


def train_base_policy(directory):
    """Returns the directories of the demonstrations and of the model."""
    bags = record_episodes(directory / "bags", "place", _FIRST_SEED, 30, demonstrate_task)
    train_dense_policy([bags], directory / "model", _TRAINING_STEPS)
    return bags, directory / "model"


def benchmark_braking(directory):
    rows = []
    with open_live_station(directory / "braking", _FIRST_SEED) as station:
        for name, is_unplugged in (("Dead-man released", False), ("Unplugged", True)):
            for deflection in (0.15 / station.client.rig.speed, 1):
                trials = [
                    measure_braking(station, deflection, is_unplugged) for _ in range(_TRIAL_COUNT)
                ]
                speed, *maxima = np.max(trials, axis=0)
                rows.append([name, f"{speed:.2f}", *map(round, maxima)])
    header = ["", "Speed, m/s", "Slowing after, ms", "At rest after, ms", "Travel, mm"]
    print_table(f"Braking in simulated time, the worst of {_TRIAL_COUNT} trials", header, rows)


def benchmark_training(directory):
    _, model = train_base_policy(directory)
    print(f"30 episodes on a gamepad train to {evaluate_policy(model, 'place', 40)} of 40.")


if __name__ == "__main__":
    benchmarks = {"braking": benchmark_braking, "training": benchmark_training}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--out", type=Path, required=True, help="a run resumes from its contents")
    parsed = parser.parse_args()
    benchmarks[parsed.benchmark](parsed.out)
