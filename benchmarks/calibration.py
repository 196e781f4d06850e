"""Calibration with no initial estimate, and camera shift detection, on noisy simulated depth."""

import argparse
from collections import Counter
from dataclasses import replace
from functools import cache

import mujoco
import numpy as np
from scipy.spatial.transform import Rotation

from benchmarks.tables import print_table
from perception.calibration.extrinsics_monitor import ExtrinsicsMonitor
from perception.calibration.procedure import calibrate_camera
from perception.config.rig import load_rig
from perception.errors import PerceptionError
from perception.geometry import compute_rotation_vector, displace_pose, make_look_at_pose, make_pose
from perception.robots.franka import FR3
from perception.sensors.synchronizer import ObservationSynchronizer
from perception.sim.camera_poses import place_cameras
from perception.sim.episode import EpisodeConfig, SimEpisode
from perception.sim.expert import ScriptedExpert
from perception.sim.objects import SceneBuilder
from perception.sim.rendering import INTRINSICS, to_mujoco_camera_pose
from perception.sim.scene import create_scene
from perception.sim.world import World
from perception.types import DEFAULT_STEP_SECONDS, SECOND, Frame
from perception.utils.parallel import parallel_map

FIRST_SEED, SAMPLE_COUNT = 190_000, 10


@cache
def _create_world(detailed):
    builder = SceneBuilder(rng := np.random.default_rng(FIRST_SEED))
    builder.spec = create_scene(rng, detailed)
    builder.add_clutter([])
    return World(builder.spec, place_cameras(load_rig(), "seen", 0, 2), rng, SECOND, 0.08)


def render_calibration_frames(seed, name, detailed=True, count=SAMPLE_COUNT):
    """A camera's true pose, and its frames of the arm in random joint configurations."""
    world = _create_world(detailed)
    rng = np.random.default_rng(seed)
    if name == "front":
        azimuth, elevation = rng.uniform((-2.4, 0.35), (2.4, 1.05))
        direction = np.array(
            [
                np.cos(azimuth) * np.cos(elevation),
                np.sin(azimuth) * np.cos(elevation),
                np.sin(elevation),
            ]
        )
        true_pose = make_look_at_pose(
            (0.5, 0, 0.1) + rng.uniform(0.8, 1.3) * direction, rng.normal((0.5, 0, 0.1), 0.03)
        )
    else:
        true_pose = make_look_at_pose(
            rng.normal((0.07, 0, 0.02), 0.01), rng.normal((0.02, 0, 0.22), 0.02)
        )
    true_pose = true_pose @ make_pose(
        (0, 0, 0), Rotation.from_euler("z", rng.uniform(-np.pi, np.pi))
    )
    world.model.camera(name).pos, world.model.camera(name).quat = to_mujoco_camera_pose(true_pose)
    frames = []
    for _ in range(count):
        position = rng.uniform((0.35, -0.22, 0.1), (0.62, 0.22, 0.3))
        rotation = rng.uniform(-1, 1, 3)
        hand = displace_pose(
            FR3.forward_kinematics(FR3.home), np.zeros(3), rotation * (0.45, 0.45, 0.9)
        )
        hand[:3, 3] = position
        world.data.qpos[:7] = q = FR3.inverse_kinematics(hand, FR3.home, 20)
        mujoco.mj_kinematics(world.model, world.data)
        mujoco.mj_camlight(world.model, world.data)
        color, depth = world.renderer.capture_rgbd(world.data, name)
        frames.append(Frame(depth, 0.001, INTRINSICS, np.eye(4), color, 0, q))
    return true_pose, frames


def _measure_calibration_error(job):
    name, seed = job
    true_pose, frames = render_calibration_frames(seed, name)
    try:
        pose = calibrate_camera(
            FR3, frames, place_cameras(load_rig(), "seen", 0, 2).cameras[name], False
        ).pose
    except PerceptionError:
        return np.nan, np.nan
    rotation = np.linalg.norm(compute_rotation_vector(pose, true_pose))
    return 1000 * np.linalg.norm((pose - true_pose)[:3, 3]), np.degrees(rotation)


def measure_detection_delay(seed, size=0.02):
    """Seconds from a mid-task camera shift to the fault: negative if before it, NaN if never."""
    episode = SimEpisode(EpisodeConfig("order", "unseen"), seed)
    rng = np.random.default_rng(seed)
    synchronizer = ObservationSynchronizer(episode.rig)
    expert = ScriptedExpert(episode.task)
    monitor = ExtrinsicsMonitor(FR3, 0.012, True)
    shift_time, direction, delay = rng.uniform(4, 7), rng.normal(size=3), [np.nan]

    def select_action():
        frame, elapsed = (
            synchronizer.poll_observation().frames[0],
            episode.task.elapsed - shift_time,
        )
        shift = make_pose(size * direction / np.linalg.norm(direction) * (elapsed > 0))
        monitor.update(replace(frame, pose=shift @ frame.pose))
        delay[0] = elapsed if monitor.fault else np.nan
        return None if monitor.fault or elapsed > 4 else expert.select_action()

    episode.run(synchronizer.add_message, select_action, DEFAULT_STEP_SECONDS)
    return delay[0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=60)
    seeds, rows = range(FIRST_SEED, FIRST_SEED + parser.parse_args().trials), []
    for name in ("front", "wrist"):
        errors = np.array(
            parallel_map(_measure_calibration_error, [(name, seed) for seed in seeds], name)
        )
        counts = Counter(
            "refused" if np.isnan(mm) else mm < 3 and degrees < 0.5 for mm, degrees in errors
        )
        statistics = [f"{x:.2f}" for x in (*np.nanmedian(errors, 0), *np.nanmax(errors, 0))]
        rows.append([name, counts[True], counts["refused"], *statistics])
    heading = ["", "Within 3 mm and 0.5°", "Refused", "Median, mm", "°", "Worst, mm", "°"]
    print_table(f"Calibration, {len(seeds)} trials", heading, rows)
    delays = np.array(parallel_map(measure_detection_delay, seeds[: len(seeds) // 2], "bumps"))
    row = [len(delays), ((delays >= 0) & (delays <= 2)).sum(), (delays < 0).sum()]
    heading = ["Bumps", "Noticed within 2 s", "False alarms", "Median, s", "Slowest, s"]
    print_table("A 2 cm bump", heading, [[*row, np.nanmedian(delays), np.max(delays)]])
