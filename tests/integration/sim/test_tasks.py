import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perception.config.rig import load_rig
from perception.geometry import transform_points
from perception.policies.language.vocabulary import split_words
from perception.sim.camera_poses import add_calibration_error, place_cameras
from perception.sim.episode import EpisodeConfig, SimEpisode
from perception.sim.expert import ScriptedExpert, SimulatedTeleoperator
from perception.sim.instructions import sample_instruction
from perception.sim.objects import LayoutError, SceneBuilder, SceneObject
from perception.sim.tasks import TASKS
from perception.sim.tasks.base import Task
from perception.types import DEFAULT_STEP_SECONDS, SECOND, ActionChunk
from support.sensor_data import T0

seeds = st.integers(7000, 9000)


def make_task(name, seed=0) -> Task:
    return TASKS[name](load_rig(), seed, T0)


def release_object(task: Task, scene_object, reference_body, offset, seconds=1.0):
    """Release an object at `offset` from a body, and return `is_done` after `seconds`."""
    data = task.world.data
    data.joint(scene_object.body).qpos[:3] = (
        data.body(reference_body).xpos + data.body(reference_body).xmat.reshape(3, 3) @ offset
    )
    task.step_until(task.world.now_ns + int(seconds * SECOND))
    return task.is_done()


@pytest.mark.parametrize("name", sorted(TASKS.keys() - {"disturbed"}))
def test_expert_completes_task(name, disabled_rendering):
    episode = SimEpisode(EpisodeConfig(name, wording="seen"), 7000)
    assert episode.run(
        lambda message: None,
        ScriptedExpert(episode.task).select_action,
        DEFAULT_STEP_SECONDS,
        checks_obstacles=False,
    )


def test_teleoperator_succeeds_with_pauses_and_regrasps(disabled_rendering):
    grasps, pauses = [], 0
    for seed in range(7000, 7006):
        episode, hand_positions, widths = SimEpisode(EpisodeConfig("stack"), seed), [], []
        teleoperator, episode.time_limit = SimulatedTeleoperator(episode.task, seed), 40

        def select_action(
            teleoperator=teleoperator,
            world=episode.task.world,
            hand_positions=hand_positions,
            widths=widths,
        ):
            hand_positions.append(world.hand)
            widths.append((chunk := teleoperator.select_action()).widths[0])
            return chunk

        assert episode.run(
            lambda message: None, select_action, DEFAULT_STEP_SECONDS, checks_obstacles=False
        )
        grasps.append((np.diff(widths) < 0).sum())
        is_still = np.linalg.norm(np.diff(hand_positions, axis=0), axis=1) < 0.0005
        pauses += (is_still & (np.array(hand_positions)[1:, 2] > 0.08))[5:-15].sum()
    assert set(grasps) == {1, 2}
    assert pauses > 10


@pytest.mark.parametrize("name", sorted(TASKS))
def test_task_fails_without_motion(name, disabled_rendering):
    episode = SimEpisode(EpisodeConfig(name, wording="seen"), 7001)
    episode.time_limit = 2
    assert not episode.run(
        lambda m: None,
        lambda: ActionChunk.make_hold(episode.task.world.now_ns),
        DEFAULT_STEP_SECONDS,
        checks_obstacles=False,
    )


def test_place_requires_only_target_at_rest_in_tray_and_open_gripper():
    task = make_task("place")
    (cube,) = task.task_objects
    assert not release_object(task, cube, "tray", (0.12, 0, 0.03))
    assert not release_object(task, cube, "tray", (0, 0, 0.1), seconds=0.05)
    assert release_object(task, cube, "tray", (0.04, 0.04, 0.03))
    other = SceneObject("object1", "", "")
    assert not release_object(task, other, "tray", (-0.025, -0.025, 0.04))
    assert release_object(task, other, "tray", (-0.2, -0.2, 0.05), seconds=2)
    task.world.target_width = 0
    assert not release_object(task, cube, "tray", (0, 0, 0.03))


def test_stack_requires_correct_order_and_2_cm_alignment():
    task = make_task("stack")
    top, base = task.task_objects
    assert not release_object(task, top, base.body, (0.022, 0, 0.041))
    assert release_object(task, top, base.body, (0.015, 0, 0.041))
    assert not release_object(task, top, base.body, (0.1, 0, 0.001))
    assert not release_object(task, base, top.body, (0, 0, 0.041))


@pytest.mark.parametrize(("order", "is_success"), [((0, 1, 2), True), ((0, 2, 1), False)])
def test_order_requires_instructed_sequence(order, is_success):
    task = make_task("order")
    done = [
        release_object(task, task.task_objects[i], "tray", (0.06 * (i - 1), 0, 0.03)) for i in order
    ]
    assert done == [False, False, is_success]


def test_recall_never_shows_card_and_cubes_together():
    task, alphas = make_task("recall"), set()
    world = task.world
    for step in range(1, 20):
        task.step_until(T0 + step * SECOND // 10)
        covers = (world.model.geom(f"cover of {cube.body}").rgba[3] for cube in task.task_objects)
        alphas.add((world.model.geom("card").rgba[3], *covers))
    assert alphas == {(1, 1, 1, 1), (0, 0, 0, 0)}


@pytest.mark.parametrize("seed", range(7000, 7004))
def test_disturbance_displaces_cube_6_cm_before_completion(seed, disabled_rendering):
    episode = SimEpisode(EpisodeConfig("disturbed"), seed)
    task, expert, positions = episode.task, ScriptedExpert(episode.task), []

    def select_action():
        positions.append(
            [task.world.data.joint(cube.body).qpos[:2].copy() for cube in task.task_objects]
        )
        return None if task.was_disturbed else expert.select_action()

    episode.run(lambda message: None, select_action, DEFAULT_STEP_SECONDS, checks_obstacles=False)
    assert task.was_disturbed
    assert np.linalg.norm(np.subtract(*positions[-2:]), axis=1).max() == pytest.approx(
        0.06, abs=0.03
    )


@settings(max_examples=15)
@given(seeds)
def test_add_clutter_adds_same_color_and_same_shape_distractors(seed):
    builder = SceneBuilder(np.random.default_rng(seed))
    target = builder.add_object("red", "bar")
    try:
        builder.add_clutter([target])
    except LayoutError:
        return
    matches = {(other.color == "red", other.shape == "bar") for other in builder.objects[1:]}
    assert matches - {(False, False)} == {(True, False), (False, True)}


@pytest.mark.parametrize("task", ["place", "stack", "sort", "order", "recall", "open", "close"])
def test_seen_and_unseen_instructions_are_disjoint(task):
    objects = [(name, "cube") for name in ("red", "green", "blue")]
    rng = np.random.default_rng(0)
    seen, unseen = (
        {tuple(split_words(sample_instruction(task, objects, wording, rng))) for _ in range(2000)}
        for wording in ("seen", "unseen")
    )
    assert not seen & unseen


def test_seen_and_unseen_azimuths_differ_by_over_16_degrees():
    def sample_azimuths(views):
        rigs = (place_cameras(load_rig(), views, seed) for seed in range(60))
        x, y, _ = np.transpose([rig.cameras["front"].pose.translation for rig in rigs])
        return np.degrees(np.arctan2(y, x - 0.5))

    assert np.abs(sample_azimuths("seen")[:, None] - sample_azimuths("unseen")).min() > 16


def test_calibration_error_is_about_3_mm_at_table():
    rig, centre = load_rig(), np.array([0.5, 0, 0])
    calibrated = rig.cameras["front"].pose.pose
    true_poses = (
        add_calibration_error(rig, seed).cameras["front"].pose.pose for seed in range(100)
    )
    errors = [
        transform_points(calibrated @ np.linalg.inv(true_pose), centre) - centre
        for true_pose in true_poses
    ]
    assert 0.0025 < np.linalg.norm(errors, axis=1).mean() < 0.004
