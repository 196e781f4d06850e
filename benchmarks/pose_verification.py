"""Confirmation of right and wrong camera poses, and detection of slips, on simulated depth."""

import argparse
from collections import Counter
from dataclasses import replace
from itertools import cycle, islice

import mujoco
import numpy as np
from scipy.spatial.transform import Rotation

from benchmarks.tables import print_table
from perception.calibration.monitor import CameraPoseMonitor
from perception.config.rig import load_rig
from perception.geometry import compute_rotation_vector, displace_pose, make_look_at_pose, make_pose
from perception.robots.franka import FR3, FRANKA_HAND
from perception.sensors.synchronizer import ObservationSynchronizer
from perception.sim.camera_poses import add_calibration_error, place_cameras
from perception.sim.episode import EpisodeConfig, SimEpisode
from perception.sim.expert import ScriptedExpert
from perception.sim.objects import SceneBuilder
from perception.sim.rendering import INTRINSICS, add_sensor_noise, to_mujoco_camera_pose
from perception.sim.scene import create_scene
from perception.sim.world import World
from perception.types import DEFAULT_STEP_SECONDS, SECOND, EndEffectorState, Frame, Observation
from perception.utils.parallel import parallel_map

FIRST_SEED = 191_000
FRAME_NS = SECOND // 30
ERROR_KINDS = (
    "translation",
    "rotation",
    "along the optical axis",
    "roll",
    "in the table's plane",
    "pan",
    "about the base",
    "about the hand",
    "about the base, far",
    "mirrored",
)
TASKS = ("place", "stack", "sort", "order", "recall", "drawer", "wipe")


def create_rig(views, seed, cameras=("front",)):
    """`views` is `default` for the view of sim.yaml, or as for `place_cameras`."""
    rig = load_rig()
    placed = place_cameras(rig, "unseen" if views == "default" else views, seed, 3).cameras
    placed |= rig.cameras if views == "default" else {}
    return rig.model_copy(update={"cameras": {name: placed[name] for name in cameras}})


def create_world(rig, seed, detailed=False):
    builder = SceneBuilder(rng := np.random.default_rng(seed))
    builder.spec = create_scene(rng, detailed)
    builder.add_tray(0.08)
    builder.add_clutter([])
    return World(builder.spec, rig, rng, SECOND, FRANKA_HAND.max_width)


def move_hand(world, position, rotation_vector=(0, 0, 0)):
    hand = displace_pose(FR3.forward_kinematics(FR3.home), np.zeros(3), np.array(rotation_vector))
    hand[:3, 3] = position
    world.data.qpos[:7] = FR3.inverse_kinematics(hand, FR3.home, 20)
    mujoco.mj_kinematics(world.model, world.data)
    mujoco.mj_camlight(world.model, world.data)


def capture_observations(world, rig, count=8):
    """Observations of the arm at rest, with the true camera poses and independent noise."""
    rng, hand, streams = np.random.default_rng(0), FR3.forward_kinematics(world.q, "hand"), []
    for name, camera in rig.cameras.items():
        pose = hand @ camera.pose.pose if camera.is_on_wrist else camera.pose.pose
        exact = world.renderer.render_rgbd(world.data, name)
        images = [add_sensor_noise(*exact, rng) for _ in range(count)]
        streams.append([Frame(d, 0.001, INTRINSICS, pose, rgb, 0, world.q) for rgb, d in images])
    state = EndEffectorState(FR3.forward_kinematics(world.q), world.width, 0.0)
    return [Observation(0, frames, state) for frames in zip(*streams, strict=True)]


def apply_error(observation, index, error, depth_bias=0.0):
    """The observation with `error`, a transform in the optical frame, in one camera's pose."""
    frames = list(observation.frames)
    depth_scale = frames[index].depth_scale * (1 + depth_bias)
    frames[index] = replace(frames[index], pose=frames[index].pose @ error, depth_scale=depth_scale)
    return replace(observation, frames=tuple(frames))


class Playback:
    """Feeds observations to a monitor at 30 Hz."""

    def __init__(self, rig):
        self.monitor, self._stamp_ns = CameraPoseMonitor(rig), SECOND

    def feed_observations(self, observations, count):
        for observation in islice(cycle(observations), count):
            self._stamp_ns += FRAME_NS
            frames = tuple(replace(x, stamp_ns=self._stamp_ns) for x in observation.frames)
            self.monitor.update(replace(observation, stamp_ns=self._stamp_ns, frames=frames))


def sample_direction(rng):
    direction = rng.normal(size=3)
    return direction / np.linalg.norm(direction)


def sample_small_error(rng):
    """Up to 1 cm and 1°; half of the samples have exactly that size."""
    size = min(rng.uniform(0, 2), 1)
    rotation = Rotation.from_rotvec(size * np.radians(1) * sample_direction(rng))
    return make_pose(size * 0.01 * sample_direction(rng), rotation)


def sample_large_error(rng, kind, observation, index):
    """At least 5 cm or 5°; half of the samples of most kinds have exactly that size."""
    pose, up = observation.frames[index].pose, np.array([0, 0, 1.0])
    size, sign = max(np.exp(rng.uniform(-2, 2)), 1), rng.choice((-1, 1))
    translation, axis, pivot = np.zeros(3), np.zeros(3), pose[:3, 3]
    match kind:
        case "translation":
            translation = sample_direction(rng)
        case "along the optical axis":
            translation = pose[:3, 2]
        case "in the table's plane":
            translation = np.cross(up, sample_direction(rng))
        case "rotation":
            axis = sample_direction(rng)
        case "roll":
            axis = pose[:3, 2]
        case "pan":
            axis = up
        case "about the base":
            axis, pivot = up, np.zeros(3)
        case "about the base, far":
            axis, pivot, size = up, np.zeros(3), rng.uniform(2, 36)
        case "about the hand":
            axis, pivot = up, observation.hand.pose[:3, 3]
        case "mirrored":
            camera_position, target = (
                pose[:3, 3] * (1, -1, 1),
                (pose[:3, 3] + pose[:3, 2]) * (1, -1, 1),
            )
            error = np.linalg.inv(pose) @ make_look_at_pose(camera_position, target)
            if measure_error_size(error) >= 1:
                return error
            axis = up

    def create_error(step):
        rotation = Rotation.from_rotvec(step * axis)
        moved = make_pose(pivot + step * translation, rotation) @ make_pose(-pivot) @ pose
        return np.linalg.inv(pose) @ moved

    return create_error(sign * size * 1.001e-3 / measure_error_size(create_error(1e-3)))


def measure_error_size(error):
    """1 at 5 cm or 5°."""
    rotation = np.linalg.norm(compute_rotation_vector(np.eye(4), error))
    return max(np.linalg.norm(error[:3, 3]) / 0.05, rotation / np.radians(5))


def capture_scenario(scenario, seed):
    """The rig, and the observations at each of the arm's joint configurations."""
    views, cameras, motion, detailed = scenario
    rig, rng = create_rig(views, seed, cameras), np.random.default_rng([seed, 1])
    rig = rig.model_copy(update={"table": 0.0}) if motion == "tilts" else rig
    world, stages = create_world(rig, seed, detailed), []
    for _ in range({"start": 0, "over the table": 1, "tilts": 6}[motion]):
        position = rng.uniform((0.42, -0.1, 0.08), (0.58, 0.1, 0.16)) + (
            0,
            0,
            0.15 * (motion == "tilts"),
        )
        move_hand(world, position, rng.uniform(-1, 1, 3) * (0.5 if motion == "tilts" else 0.1))
        stages.append(capture_observations(world, rig))
    stages = stages or [capture_observations(world, rig)]
    world.close()
    return rig, stages


def run_confirmation(rig, stages, error, depth_bias):
    """The last camera's fault after 1.3 s at each stage, or None once it is confirmed."""
    playback, name = Playback(rig), [*rig.cameras][-1]
    for observations in stages:
        perturbed = [apply_error(x, -1, error, depth_bias) for x in observations]
        for _ in range(5):
            playback.feed_observations(perturbed, 8)
            if playback.monitor.get_fault(name) is None:
                return None
    return playback.monitor.get_fault(name)


def run_trial(job):
    """The faults of one right and one wrong pose."""
    scenario, seed = job
    (rig, stages), rng = capture_scenario(scenario, seed), np.random.default_rng([seed, 2])
    kind = ERROR_KINDS[seed % len(ERROR_KINDS)]
    errors = sample_small_error(rng), sample_large_error(rng, kind, stages[0][0], -1)
    return [run_confirmation(rig, stages, x, rng.uniform(-0.01, 0.01)) for x in errors]


def run_slip(job):
    """Seconds from a slip in mid-task to the fault: negative if before it, NaN if never."""
    task, seed, camera, translation, degrees = job
    episode, rng = (
        SimEpisode(EpisodeConfig(task, "unseen", cameras=2), seed),
        np.random.default_rng(seed),
    )
    cameras = {
        n: c.model_copy(update={"verify_pose": False}) for n, c in episode.rig.cameras.items()
    }
    monitor = CameraPoseMonitor(episode.rig.model_copy(update={"cameras": cameras}))
    synchronizer, expert, world = (
        ObservationSynchronizer(episode.rig),
        ScriptedExpert(episode.task),
        episode.task.world,
    )
    rotation = Rotation.from_rotvec(np.radians(degrees) * sample_direction(rng))
    error = make_pose(translation * sample_direction(rng), rotation)
    slipped = add_calibration_error(episode.rig, seed).cameras[camera].pose.pose @ error
    start = rng.uniform(1, 4) if translation or degrees else np.inf
    delays = []

    def select_action():
        observation, elapsed = synchronizer.poll_observation(), episode.task.elapsed - start
        monitor.update(observation)
        if elapsed > -DEFAULT_STEP_SECONDS:
            world.model.camera(camera).pos, world.model.camera(camera).quat = to_mujoco_camera_pose(
                slipped
            )
        if any(map(monitor.get_fault, cameras)):
            delays.append(elapsed)
        return None if delays or elapsed > 6 else expert.select_action()

    episode.run(synchronizer.add_message, select_action, DEFAULT_STEP_SECONDS)
    return delays[0] if delays else np.nan


SCENARIOS = {
    "`sim.yaml`'s view, at the start": ("default", ("front",), "start", False),
    "The same, detailed arm": ("default", ("front",), "start", True),
    "Seen views, at the start": ("seen", ("front",), "start", False),
    "Unseen views, at the start": ("unseen", ("front",), "start", False),
    "Seen views, hand over the table": ("seen", ("front",), "over the table", False),
    "Unseen views, hand over the table": ("unseen", ("front",), "over the table", False),
    "Second fixed camera, at the start": ("default", ("front", "side"), "start", False),
    "Wrist beside `sim.yaml`'s view, at the start": ("default", ("front", "wrist"), "start", False),
    "Wrist alone, at the start": ("default", ("wrist",), "start", False),
    "Wrist alone, six tilts, with `table`": ("default", ("wrist",), "tilts", False),
}
SLIPS = {
    "Wrist, 2 cm": ("wrist", 0.02, 0),
    "Wrist, 5°": ("wrist", 0, 5),
    "Wrist, 5 cm and 20°": ("wrist", 0.05, 20),
    "Fixed, 2 cm": ("front", 0.02, 0),
    "None": ("wrist", 0, 0),
}


def report_confirmation(seeds):
    rows = []
    for name, scenario in SCENARIOS.items():
        faults = parallel_map(run_trial, [(scenario, seed) for seed in seeds], name)
        right, wrong = (
            Counter(fault and "is wrong" in fault for fault in column)
            for column in zip(*faults, strict=True)
        )
        rows.append([name, right[None], right[True], wrong[None], wrong[True]])
    heading = ["", "Right: confirmed", "called wrong", "Wrong: confirmed", "called wrong"]
    print_table(f"{len(seeds)} right and {len(seeds)} wrong poses", heading, rows)


def report_slips(seeds):
    rows = []
    for name, slip in SLIPS.items():
        jobs = [(TASKS[seed % len(TASKS)], seed, *slip) for seed in seeds]
        delays = np.array(parallel_map(run_slip, jobs, name))
        detected = delays[delays >= 0]
        slowest = f"{detected.max():.1f}" if len(detected) else ""
        rows.append([name, len(detected), slowest, (delays < 0).sum()])
    print_table(
        f"Slips, {len(seeds)} episodes", ["", "Detected", "Slowest, s", "False alarms"], rows
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=100, help="poses of each kind")
    parser.add_argument("--episodes", type=int, default=14, help="for each kind of slip")
    arguments = parser.parse_args()
    report_confirmation(range(FIRST_SEED, FIRST_SEED + arguments.trials))
    report_slips(range(FIRST_SEED, FIRST_SEED + arguments.episodes))
