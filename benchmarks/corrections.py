"""Corrections against fresh demonstrations, on layouts where a `place` policy fails."""

import argparse
from pathlib import Path

from benchmarks.tables import print_table
from benchmarks.teleop_operator.corrector import Corrector
from benchmarks.teleop_operator.stepped_station import record_episodes
from benchmarks.teleoperation import (
    demonstrate_task,
    evaluate_policy,
    train_base_policy,
    train_dense_policy,
)
from perception.datasets.factory import open_episodes
from perception.engines.runtime import choose_runtime
from perception.policies.factory import load_model
from perception.policies.pipeline import create_pipeline
from perception.sim.objects import SHAPES, TRAY_FLOOR
from perception.sim.scene import GEOM
from perception.sim.tasks.tray import PlaceTask

_TASK = "benchmarks.corrections:ShiftedPlaceTask"
_FIRST_SEED, _EPISODE_COUNT, _FINE_TUNING_STEPS = 31_000, 20, 400
_STAND_HEIGHT, _STAND_CLEARANCE = 0.12, 0.19  # m; the hand must fit beside the stand


class ShiftedPlaceTask(PlaceTask):
    """The tray is on a stand. In every demonstration of the policy, it was on the table."""

    def build_scene(self, builder):
        builder.add_tray(self.tray_half_size)
        tray, half_height = builder.spec.body("tray"), _STAND_HEIGHT / 2
        tray.pos[2] = _STAND_HEIGHT
        size = (self.tray_half_size, self.tray_half_size, half_height)
        grey = (*[self.rng.uniform(0.3, 0.8)] * 3, 1)
        tray.add_geom(type=GEOM.mjGEOM_BOX, size=size, pos=(0, 0, -half_height), rgba=grey)
        builder.reserve_area(tray.pos[:2].copy(), _STAND_CLEARANCE)
        self.targets = [builder.add_object(self.sample_colors(1)[0])]
        return "place", self.targets

    def _is_placed(self, target):
        max_height = _STAND_HEIGHT + TRAY_FLOOR + SHAPES[target.shape].half_size[2] + 0.003
        height = self.world.data.body(target.body).xpos[2]
        return height < max_height and self.is_released_at_rest(target.body)


def compute_operator_seconds(directory):
    """For how long the operator had control, over all episodes."""
    total = 0.0
    for episode in open_episodes([directory]):
        labels = episode.open_reader().read_labels()
        spans = labels.correction_spans
        whole_episode = [(0, labels.measured_trajectory.times[-1])]
        total += sum(end - start for start, end in (whole_episode if spans is None else spans))
    return round(total)


def correct_policy(station, seed):
    return Corrector(station, seed).run_episode()


def benchmark_corrections(directory, scored_count):
    bags, model = train_base_policy(directory)
    rows = [["Before", 0, evaluate_policy(model, _TASK, scored_count)]]
    pipeline = create_pipeline(load_model(model, "policy"), 1, choose_runtime())
    for name, operator in (
        ("corrections", (correct_policy, pipeline)),
        ("demonstrations", (demonstrate_task,)),
    ):
        new_bags = record_episodes(directory / name, _TASK, _FIRST_SEED, _EPISODE_COUNT, *operator)
        tuned = directory / f"{name}_model"
        train_dense_policy([bags, new_bags], tuned, _FINE_TUNING_STEPS, "--from", model)
        success_count = evaluate_policy(tuned, _TASK, scored_count)
        rows.append([f"{_EPISODE_COUNT} {name}", compute_operator_seconds(new_bags), success_count])
    header = ["", "Operator in control, s", f"Successes of {scored_count}"]
    print_table("Placing with the tray on a stand", header, rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    help_text = "a run resumes from its contents, also from those of benchmarks.teleoperation"
    parser.add_argument("--out", type=Path, required=True, help=help_text)
    parser.add_argument("--episodes", type=int, default=40, help="on which each model is scored")
    arguments = parser.parse_args()
    benchmark_corrections(arguments.out, arguments.episodes)
