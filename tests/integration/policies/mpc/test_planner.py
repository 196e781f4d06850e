from dataclasses import replace

import mujoco
import numpy as np
import pytest

from perception.config.rig import load_rig
from perception.engines.runtime import choose_runtime
from perception.errors import PerceptionError
from perception.evaluation.closed_loop import run_closed_loop
from perception.geometry import make_pose
from perception.policies.hold import HoldReason
from perception.policies.mpc.goal import build_goal_from_frames
from perception.policies.mpc.guide import load_guide
from perception.policies.mpc.planner import Planner
from perception.policies.pipeline import InferencePipeline
from perception.policies.policy import PolicyContext
from perception.sensors.synchronizer import ObservationSynchronizer
from perception.sim.episode import EpisodeConfig, SimEpisode
from perception.sim.expert import ScriptedExpert
from perception.types import DEFAULT_STEP_SECONDS


@pytest.fixture(scope="module")
def pipeline(world_model):
    return InferencePipeline(
        Planner(world_model, 1, choose_runtime("openvino"), load_rig().workspace)
    )


def build_episode(task, seed=7000):
    return SimEpisode(EpisodeConfig(task, "unseen"), seed)


def capture_first_observation(episode):
    synchronizer, observations = ObservationSynchronizer(episode.rig), []
    episode.run(
        synchronizer.add_message,
        lambda: observations.append(synchronizer.poll_observation()),
        DEFAULT_STEP_SECONDS,
    )
    return observations[0]


@pytest.mark.parametrize("task", ["goal-reach", "goal-place", "goal-push"])
def test_planner_completes_task_from_one_goal_image(pipeline, task):
    assert run_closed_loop(build_episode(task), pipeline) is None


def test_planner_holds_when_camera_is_blank(pipeline):
    assert "no depth" in run_closed_loop(build_episode("goal-reach"), pipeline, blank=True)


def test_planner_is_deterministic_for_fixed_seed(pipeline):
    final_joint_positions = []
    for _ in range(2):
        run_closed_loop(episode := build_episode("goal-reach", 7001), pipeline)
        final_joint_positions.append(episode.task.world.q)
    np.testing.assert_array_equal(*final_joint_positions)


def test_goal_cost_is_high_when_only_object_is_misplaced(pipeline):
    costs = []
    for is_misplaced in (False, True):
        episode = build_episode("goal-push", 7002)
        task, data = episode.task, episode.task.world.data
        pipeline.policy.set_goal_images([[task.render_goal_image()]])
        pipeline.reset()
        cube, final_state = data.joint(task.task_objects[0].body), task._make_goal_state()
        data.qpos[:9] = final_state.qpos[:9]
        cube.qpos = cube.qpos if is_misplaced else final_state.joint(cube.name).qpos
        mujoco.mj_forward(task.world.model, data)
        pipeline(capture_first_observation(episode))
        costs.append(pipeline.policy.goal_monitor.cost)
    assert costs[0] < 0.01
    assert costs[1] > 0.2


@pytest.mark.parametrize("is_misplaced", [False, True])
def test_planner_reports_mismatch_for_undetected_misplaced_object(pipeline, is_misplaced):
    episode, planner = build_episode("goal-push", 7002), pipeline.policy
    task, data = episode.task, episode.task.world.data
    pipeline.policy.set_goal_images([[task.render_goal_image()]])
    planner.set_goals([replace(goal, objects=goal.objects[:0]) for goal in planner.goals])
    pipeline.reset()
    cube, final_state = data.joint(task.task_objects[0].body), task._make_goal_state()
    data.qpos[:9] = final_state.qpos[:9]
    cube.qpos = cube.qpos if is_misplaced else final_state.joint(cube.name).qpos
    mujoco.mj_forward(task.world.model, data)
    observation = capture_first_observation(episode)
    for second in range(16):
        pipeline(replace(observation, stamp_ns=observation.stamp_ns + second * 10**9))
    assert planner.hold_reason == (
        HoldReason.SCENE_MISMATCH if is_misplaced else HoldReason.REACHED
    )


def test_planner_follows_goals_in_order_then_holds(pipeline):
    episode, planner = build_episode("goal-reach"), pipeline.policy
    task, hand_goals, goal_images, final_positions = (
        episode.task,
        [(0.45, 0.15, 0.15), (0.55, -0.1, 0.2)],
        [],
        {},
    )
    for task.hand_goal in map(np.array, hand_goals):
        goal_images.append([task.render_goal_image()])
    pipeline.policy.set_goal_images(goal_images)
    pipeline.reset()
    synchronizer, task.is_done = ObservationSynchronizer(episode.rig), lambda: False

    def compute_chunk():
        chunk, final_positions[planner.goal_index] = (
            pipeline(synchronizer.poll_observation()),
            task.world.hand,
        )
        assert (len(chunk.times) == 0) == bool(planner.hold_reason)
        return None if planner.goal_index and planner.goal_monitor.is_finished else chunk

    episode.run(synchronizer.add_message, compute_chunk, DEFAULT_STEP_SECONDS)
    assert planner.hold_reason == HoldReason.REACHED
    np.testing.assert_allclose(list(final_positions.values()), hand_goals, atol=0.02)


def test_planner_reports_stuck_only_while_enabled(pipeline):
    episode, planner = build_episode("goal-reach"), pipeline.policy
    pipeline.policy.set_goal_images([[episode.task.render_goal_image()]])
    pipeline.reset()
    observation = capture_first_observation(episode)
    for planner.is_enabled, start_index, outcome in ((False, 0, None), (True, 8, HoldReason.STUCK)):
        for second in range(2 * start_index, 2 * start_index + 16, 2):
            chunk = pipeline(replace(observation, stamp_ns=observation.stamp_ns + second * 10**9))
        assert (planner.hold_reason, len(chunk.times) == 0) == (outcome, bool(outcome))


def test_planner_holds_without_valid_goal(pipeline, world_model):
    episode = build_episode("goal-reach")
    goal_image = episode.task.render_goal_image()
    pipeline.policy.set_goal_images([])
    assert len(pipeline(capture_first_observation(episode)).times) == 0
    assert pipeline.policy.hold_reason == HoldReason.NO_GOAL
    with pytest.raises(PerceptionError, match="no depth"):
        build_goal_from_frames(world_model, [replace(goal_image, depth=None)])
    with pytest.raises(PerceptionError, match=r"outside the workspace|check the camera pose"):
        pipeline.policy.set_goal_images(
            [[replace(goal_image, pose=make_pose((0, 0.7, 0)) @ goal_image.pose)]]
        )
    assert pipeline.policy.goals == ()


def test_guided_planner_plans_grasp_and_transfer(world_model):
    runtime, demonstration, observations = choose_runtime("openvino"), build_episode("stack"), []
    synchronizer, expert = (
        ObservationSynchronizer(demonstration.rig),
        ScriptedExpert(demonstration.task),
    )
    assert demonstration.run(
        synchronizer.add_message,
        lambda: observations.append(synchronizer.poll_observation()) or expert.select_action(),
        DEFAULT_STEP_SECONDS,
    )
    guide = load_guide(
        world_model, PolicyContext(1, runtime, instruction=demonstration.task.instruction)
    )
    pipeline = InferencePipeline(
        Planner(world_model, 1, runtime, load_rig().workspace, guide=guide)
    )
    pipeline.policy.set_goal_images([observations[-1].frames])
    pipeline(observations[0])
    world, action_sequence = (
        build_episode("stack").task.world,
        pipeline.policy.optimizer.action_sequence,
    )
    top, base = (
        world.data.body(scene_object.body).xpos for scene_object in demonstration.task.task_objects
    )
    world.close()
    grasp_distances, release_distances = (
        np.linalg.norm(action_sequence[:, :3] - position, axis=1)
        for position in (top, base + (0, 0, 0.04))
    )
    assert max(grasp_distances.min(), release_distances.min()) < 0.03
    gripper_states = action_sequence[
        (grasp_distances < 0.03).argmax() + 1 : (release_distances < 0.03).argmax(), 4
    ]
    assert len(gripper_states) > 0
    assert (gripper_states > 0.5).all()
