"""An 8 cm cylinder across the arm's path, on a rig with no wrench."""

import argparse
from functools import cache, partial

import mujoco
import numpy as np
from scipy.spatial.transform import Rotation

from benchmarks.tables import print_table
from perception.geometry import transform_points
from perception.robots.franka import FR3, FRANKA_HAND
from perception.sim.episode import EpisodeConfig, SimEpisode
from perception.sim.expert import ScriptedExpert
from perception.sim.rendering import INTRINSICS
from perception.sim.scene import GEOM
from perception.sim.tasks import TASKS
from perception.types import DEFAULT_STEP_SECONDS
from perception.utils.parallel import parallel_map

RADIUS, HALF_LENGTH = 0.04, 0.2  # m
MIN_DISTANCE = 0.1  # m from the arm at which it appears; braking from 0.35 m/s takes most of that
TASK_NAMES = ("place", "stack", "sort", "drawer")
NO_FRAMES = 10**6  # steps per frame


@cache
def register_task(name):
    """The task with a cylinder under the floor. It has no contacts: distances are measured."""

    class WithCylinder(TASKS[name]):
        def build_scene(self, table):
            cylinder = table.spec.worldbody.add_body(name="cylinder", mocap=True, pos=(0, 0, -2))
            shape = {"type": GEOM.mjGEOM_CYLINDER, "size": (RADIUS, HALF_LENGTH, 0)}
            cylinder.add_geom(
                name="cylinder", rgba=(0.8, 0.6, 0.5, 1), contype=0, conaffinity=0, **shape
            )
            return super().build_scene(table)

    TASKS[f"{name} with a cylinder"] = WithCylinder
    return f"{name} with a cylinder"


def measure_distances(model, data):
    """From the cylinder to the links and the hand's body, and to the fingers."""
    cylinder, distances = model.geom("cylinder").id, [1.0, 1.0]
    for geom in np.flatnonzero(model.body_rootid[model.geom_bodyid] == model.body("hand").rootid):
        is_finger = int("finger" in model.body(model.geom_bodyid[geom]).name)
        distance = mujoco.mj_geomDistance(model, data, cylinder, geom, 1.0, None)
        distances[is_finger] = min(distances[is_finger], distance)
    return distances


def move_cylinder(model, data, position, axis):
    rotation = Rotation.align_vectors(axis, (0, 0, 1))[0]
    data.mocap_pos[0], data.mocap_quat[0] = position, rotation.as_quat(scalar_first=True)
    mujoco.mj_kinematics(model, data)


def choose_cylinder(episode, path, rng, is_static):
    """The step at which it appears, its centre and its axis: on the `path` of the fingertips, the
    hand or the wrist, across the motion, above the table and in the first camera's view."""
    model = episode.task.world.model
    data, camera = mujoco.MjData(model), next(iter(episode.rig.cameras.values())).pose.pose
    for _ in range(2000):
        hit = rng.integers(4, len(path) - 1)
        poses = FR3.compute_part_poses(path[hit : hit + 2, :7])[:, FR3.hand_part_index]
        position, following = poses[:, :3] @ (0, 0, rng.uniform(-0.1, FRANKA_HAND.tcp_offset), 1)
        if np.linalg.norm(following - position) < 0.005:
            continue
        axis = np.cross(following - position, rng.normal(size=3) * (0.3, 0.3, 1))
        axis /= np.linalg.norm(axis)
        ends = position + np.outer((-HALF_LENGTH, HALF_LENGTH), axis)
        optical = transform_points(np.linalg.inv(camera), (ends + 2 * position) / 3)
        pixels = (optical @ INTRINSICS.matrix.T / optical[:, 2:])[:, :2]
        is_in_view = ((pixels > 30) & (pixels < (610, 450))).all()
        if ends[:, 2].min() < RADIUS or not is_in_view:
            continue
        step = 0 if is_static else rng.integers(1, hit)
        data.qpos[:9] = path[step]
        move_cylinder(model, data, position, axis)
        if min(measure_distances(model, data)) > MIN_DISTANCE:
            return step, position, axis
    return None


def run_with_cylinder(seed, is_static=False, cameras=1):
    """The least distances of the arm and of the fingers, and the guard's reason for its stop.
    The scripted expert drives at full speed, and knows nothing of the cylinder."""
    task = register_task(TASK_NAMES[seed % len(TASK_NAMES)])
    setting, rng = EpisodeConfig(task, "unseen", cameras=cameras), np.random.default_rng([seed, 7])
    episode, path = SimEpisode(setting, seed), []
    expert, world = ScriptedExpert(episode.task), episode.task.world

    def record_path():
        path.append(world.data.qpos[:9].copy())
        return expert.select_action()

    episode.run(
        lambda message: None, record_path, DEFAULT_STEP_SECONDS, NO_FRAMES, checks_obstacles=False
    )
    if (choice := choose_cylinder(episode, np.array(path), rng, is_static)) is None:
        return None
    episode, distances = SimEpisode(setting, seed), [[1.0, 1.0]]
    expert, world = ScriptedExpert(episode.task), episode.task.world

    def on_message(message):
        if episode.task.elapsed >= (choice[0] - 0.5) * DEFAULT_STEP_SECONDS:
            move_cylinder(world.model, world.data, *choice[1:])
            distances.append(measure_distances(world.model, world.data))

    on_message(None)
    episode.run(on_message, expert.select_action, DEFAULT_STEP_SECONDS)
    return *np.min(distances, axis=0), episode.stop_reason


def benchmark_cylinder(seeds, episode_count):
    rows = []
    for name, is_static in (("Appears at a random moment", False), ("There from the start", True)):
        results = parallel_map(partial(run_with_cylinder, is_static=is_static), seeds, name)
        arm, fingers, reasons = zip(*list(filter(None, results))[:episode_count], strict=True)
        stop_count = sum("obstacle" in reason for reason in reasons)
        contacts = [int((np.array(x) <= 0).sum()) for x in (arm, fingers)]
        rows.append([name, len(arm), stop_count, *contacts, 1000 * min(arm), 1000 * np.median(arm)])
    heading = ["", "Episodes", "Stops", "Link or hand contacts", "Finger contacts"]
    print_table("An 8 cm cylinder", [*heading, "Least distance, mm", "Median, mm"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=100)
    parser.add_argument("--seed", type=int, default=195_000)
    arguments = parser.parse_args()
    # A few paths have no position that is in view and far enough from the arm.
    seed_count = round(1.1 * arguments.episodes)
    benchmark_cylinder(range(arguments.seed, arguments.seed + seed_count), arguments.episodes)
