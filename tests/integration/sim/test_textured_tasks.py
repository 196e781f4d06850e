"""Success conditions of the textured tasks. `test_tasks.py` runs every task's expert."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from perception.config.rig import load_rig
from perception.geometry import get_rotation, make_pose
from perception.policies.language.grammar import UNPARSED, parse_frame
from perception.policies.language.normalization import extract_command
from perception.sim.episode import EpisodeConfig, SimEpisode
from perception.sim.expert import SimulatedTeleoperator
from perception.sim.instructions import sample_instruction
from perception.sim.tasks import TASKS
from perception.types import DEFAULT_STEP_SECONDS, SECOND
from support.sensor_data import T0


def make_task(name, seed=7000):
    return TASKS[name](load_rig(), seed, T0)


def move_body(task, body, reference_body, offset, pitch=0.0, seconds=1.0):
    """Set a body's pose in another's frame, and return `is_done` after `seconds`."""
    world = task.world
    rotation = Rotation.from_euler("y", pitch, degrees=True)
    pose = world.get_body_pose(reference_body) @ make_pose(offset, rotation)
    world.data.joint(body).qpos = [*pose[:3, 3], *get_rotation(pose).as_quat(scalar_first=True)]
    world.data.joint(body).qvel = 0
    task.step_until(world.now_ns + int(seconds * SECOND))
    return task.is_done()


@pytest.mark.parametrize("name", ["pour", "insert"])
def test_teleoperator_completes_task(name, disabled_rendering):
    episode = SimEpisode(EpisodeConfig(name), 7000)
    episode.time_limit *= 2
    select_action = SimulatedTeleoperator(episode.task, 7000).select_action
    assert episode.run(lambda _: None, select_action, DEFAULT_STEP_SECONDS, checks_obstacles=False)


@pytest.mark.parametrize(
    ("cup_names", "x_offset", "tilt", "is_success"),
    [
        (["cup"], 0, 62, True),
        (["cup"], 0, 58, False),
        (["cup"], 0.07, 90, False),
        (["other_cup"], 0, 90, False),
        (["other_cup", "cup"], 0, 90, False),
    ],
)
def test_pour_requires_named_cup_tilted_over_bowl(cup_names, x_offset, tilt, is_success):
    task = make_task("pour")
    for body in (getattr(task, name).body for name in cup_names):
        start = task.world.get_body_pose(body)[:3, 3]
        assert not move_body(task, body, "bowl", (x_offset, 0, 0.1), tilt, seconds=0.01)
        assert not move_body(task, body, "bowl", (0, 0, 0.02), seconds=0.3)
        move_body(task, body, "world", start, seconds=0.3)
    assert task.is_done() == is_success


def test_door_requires_60_degrees():
    task = make_task("door")
    for degrees, is_success in ((58, False), (62, True)):
        task.world.data.joint("door").qpos += np.radians(degrees) - task.angle
        task.step_until(task.world.now_ns + SECOND // 10)
        assert task.is_done() == is_success


def test_clear_requires_all_targets_and_no_other_texture():
    task = next(x for seed in range(7000, 7020) if len((x := make_task("clear", seed)).targets) > 1)
    count = len(task.targets)
    done = [
        move_body(task, cube.body, "tray", (0.045 * index - 0.07, 0, 0.03), seconds=0.5)
        for index, cube in enumerate(task.targets)
    ]
    assert done == [False] * (count - 1) + [True]
    assert not move_body(task, f"object{count}", "tray", (0, 0.06, 0.03), seconds=0.5)


@pytest.mark.parametrize(("body", "is_success"), [("object0", True), ("object1", False)])
def test_pen_requires_named_pen(body, is_success):
    assert move_body(make_task("pen"), body, "tray", (0, 0, 0.012)) == is_success


@pytest.mark.parametrize(
    ("peg_name", "offset", "is_success"),
    [
        ("peg", (-0.03, 0, 0), True),
        ("peg", (-0.045, 0, 0), False),
        ("peg", (0.03, 0, 0.032), False),
        ("other_peg", (-0.03, 0, 0), False),
    ],
)
def test_insert_requires_named_peg_3_cm_inside_hole(peg_name, offset, is_success):
    task = make_task("insert")
    assert move_body(task, getattr(task, peg_name).body, "socket", offset) == is_success


@pytest.mark.parametrize(("pitch", "is_success"), [(0, True), (90, False), (180, False)])
def test_upright_requires_opening_up(pitch, is_success):
    task = make_task("upright")
    position = (*task.cup_pose[:2, 3], 0.036)
    assert move_body(task, task.cup.body, "world", position, pitch) == is_success


@pytest.mark.parametrize("template", ["pour", "door", "clear", "insert", "upright"])
def test_unseen_instructions_have_semantic_frames_of_seen_ones(template):
    def sample_frames(wording, count):
        rng = np.random.default_rng(0)
        sentences = {
            sample_instruction(template, [("striped red", "cup")], wording, rng)
            for _ in range(count)
        }
        return {parse_frame(extract_command(x).tokens, {"striped"}) for x in sentences}

    unseen = sample_frames("plain", 100)
    assert all(frame[0].role != UNPARSED for frame in unseen)
    assert unseen <= sample_frames("seen", 1000)
