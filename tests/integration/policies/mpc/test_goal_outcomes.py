"""The planner's outcomes, and when it may move again. Frames are replayed with new stamps."""

from dataclasses import replace
from functools import cache
from itertools import count

import mujoco
import numpy as np
import pytest

from perception.config.rig import load_rig
from perception.engines.runtime import choose_runtime
from perception.policies.hold import HoldReason
from perception.policies.mpc.goal_monitor import GoalMonitor
from perception.policies.mpc.planner import Planner
from perception.policies.pipeline import InferencePipeline
from perception.sensors.synchronizer import ObservationSynchronizer
from perception.sim.episode import EpisodeConfig, SimEpisode
from perception.types import DEFAULT_STEP_SECONDS, SECOND

_STAMPS_NS = count(SECOND, SECOND // 2)


@pytest.fixture(scope="module")
def pipeline(world_model):
    return InferencePipeline(
        Planner(world_model, 1, choose_runtime("openvino"), load_rig().workspace)
    )


@cache
def capture_scene(cube_state, cube_height=0.04, task_name="goal-push"):
    """Returns the goal image, and an observation with the hand at its goal."""
    episode = SimEpisode(EpisodeConfig(task_name, "unseen"), 7002)
    task, world = episode.task, episode.task.world
    body = world.model.body(task.task_objects[0].body)
    world.model.geom_size[body.geomadr[0], 2] = cube_height / 2
    world.model.geom_rgba[body.geomadr[0]] = (0.1, 0.8, 0.1, 1)
    cube = world.data.joint(body.name)
    if task_name == "goal-push":
        task.cube_goal[2] = cube.qpos[2] = cube_height / 2
    goal_image, final_state = task.render_goal_image(), task._make_goal_state()
    world.data.qpos[:9] = final_state.qpos[:9]
    if cube_state == "at goal":
        cube.qpos = final_state.joint(body.name).qpos
    elif cube_state == "absent":
        cube.qpos[:3], world.data.qpos[7:9] = (-2, 0, -0.5), 0
    mujoco.mj_forward(world.model, world.data)
    synchronizer, observations = ObservationSynchronizer(episode.rig), []
    episode.run(
        synchronizer.add_message,
        lambda: observations.append(synchronizer.poll_observation()),
        DEFAULT_STEP_SECONDS,
    )
    return goal_image, observations[0]


def start_goals(pipeline, *goal_images):
    pipeline.policy.is_enabled = True
    pipeline.policy.set_goal_images([[goal_image] for goal_image in goal_images])
    pipeline.reset()


def replay_frame(pipeline, observation, duration):
    """Returns whether the planner commanded any motion in `duration` seconds."""
    stamps_ns = [next(_STAMPS_NS) for _ in range(round(2 * duration))]
    return sum(len(pipeline(replace(observation, stamp_ns=ns)).times) for ns in stamps_ns) > 0


def remove_depth(observation):
    return replace(observation, frames=tuple(replace(f, depth=None) for f in observation.frames))


@pytest.mark.parametrize(
    ("task_name", "cube_height", "cube_state"),
    [
        ("goal-push", 0.016, "at goal"),
        ("goal-push", 0.016, "at start"),
        ("goal-push", 0.016, "absent"),
        ("goal-push", 0.04, "absent"),
        ("goal-place", 0.04, "at goal"),
    ],
)
def test_planner_reports_reached_only_with_object_at_goal(
    pipeline, task_name, cube_height, cube_state
):
    goal_image, observation = capture_scene(cube_state, cube_height, task_name)
    start_goals(pipeline, goal_image)
    replay_frame(pipeline, observation, 7)
    assert pipeline.policy.goal_monitor.is_finished
    assert (pipeline.policy.hold_reason == HoldReason.REACHED) == (cube_state == "at goal")


@pytest.mark.parametrize("is_detected", [False, True])
def test_planner_detects_missing_grasped_object_by_color_or_detector(pipeline, is_detected):
    goal_image, observation = capture_scene("absent", task_name="goal-place")
    start_goals(pipeline, goal_image)
    (goal,) = pipeline.policy.goals
    if is_detected:
        grey_clouds = [
            replace(c, colors=np.where(c.points[:, 2:] > goal.hand[2] - 0.03, 0.5, c.colors))
            for c in goal.clouds
        ]
        pipeline.policy.set_goals([replace(goal, clouds=grey_clouds)])
    else:
        pipeline.policy.set_goals([replace(goal, objects=goal.objects[:0])])
    replay_frame(pipeline, observation, 7)
    assert pipeline.policy.goal_monitor.is_finished
    assert pipeline.policy.hold_reason != HoldReason.REACHED


def test_planner_ends_goal_list_after_failure_until_new_goal(pipeline):
    (goal_image, absent), (_, misplaced) = capture_scene("absent"), capture_scene("at start")
    planner = pipeline.policy
    start_goals(pipeline, goal_image, goal_image)
    replay_frame(pipeline, absent, 6)
    assert planner.hold_reason == HoldReason.SCENE_MISMATCH
    for planner.is_enabled in (True, False, True):
        assert not replay_frame(pipeline, misplaced, 1)
    for _ in range(30):  # a gap of 15 s, which empties the memory bank
        next(_STAMPS_NS)
    assert not replay_frame(pipeline, misplaced, 1)
    assert planner.goal_index == 0
    planner.set_goals([*planner.goals, replace(planner.goals[0])])
    assert replay_frame(pipeline, misplaced, 1)
    assert planner.goal_index == 2


@pytest.mark.parametrize(
    ("wait_duration", "is_enabled", "resumes"),
    [(1, True, True), (5, True, False), (5, False, True)],
)
def test_planner_latches_after_long_wait_while_enabled(
    pipeline, wait_duration, is_enabled, resumes
):
    goal_image, observation = capture_scene("at start")
    start_goals(pipeline, goal_image)
    pipeline.policy.is_enabled = is_enabled
    assert not replay_frame(pipeline, remove_depth(observation), wait_duration)
    pipeline.policy.is_enabled = True
    assert replay_frame(pipeline, observation, 1) == resumes
    pipeline.reset()
    assert replay_frame(pipeline, observation, 1)


def test_planner_reports_stuck_for_stationary_hand_and_ignores_reenabling(pipeline):
    goal_image, observation = capture_scene("at start")
    start_goals(pipeline, goal_image)
    replay_frame(pipeline, observation, 4)
    assert pipeline.policy.hold_reason == HoldReason.STUCK
    for pipeline.policy.is_enabled in (False, True):
        assert not replay_frame(pipeline, observation, 1)


def test_start_inspection_raises_hand_once_for_occluded_position(pipeline):
    goal_image, _ = capture_scene("at goal")
    start_goals(pipeline, goal_image)
    goal = pipeline.policy.goals[0]
    monitor, hand = GoalMonitor(goal), goal.hand
    assert not monitor.start_inspection(hand[:3] + (0.5, 0, 0), hand, max_height=0.15)
    assert monitor.start_inspection(hand[:3], hand, max_height=0.15)
    raised = monitor.compute_targets(goal.objects, goal.scene, hand, False).hand
    np.testing.assert_allclose(raised[:3], [*hand[:2], 0.15])
    np.testing.assert_array_equal(
        monitor.compute_targets(goal.objects, goal.scene, raised, False).hand, hand
    )
    assert not monitor.start_inspection(hand[:3], hand, max_height=0.15)
