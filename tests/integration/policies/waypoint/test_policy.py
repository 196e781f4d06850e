"""How the shipped policy behaves, in closed loop."""

import colorsys
from dataclasses import replace

import mujoco
import numpy as np
import pytest

from perception.datasets.recording import Recording, find_bags
from perception.engines.runtime import choose_runtime
from perception.policies.hold import HoldReason
from perception.policies.pipeline import create_pipeline
from perception.sensors.synchronizer import ObservationSynchronizer
from perception.sim.episode import EpisodeConfig, SimEpisode
from perception.types import DEFAULT_STEP_SECONDS, SECOND

PLACE = "put the red cube in the tray"


@pytest.fixture
def fresh(stack):
    stack.reset()
    stack.policy.set_instruction(PLACE)
    return stack


@pytest.fixture
def first(demonstrations):
    return next(iter(Recording(find_bags([demonstrations])[0])))


def run(stack, episode, meddle=lambda chunk: chunk):
    observer = ObservationSynchronizer(episode.rig)
    return episode.run(
        observer.add_message,
        lambda: meddle(stack(observer.poll_observation())),
        DEFAULT_STEP_SECONDS,
    )


def later(observation, seconds, **changes):
    frames = (replace(observation.frames[0], **changes),)
    stamp_ns = observation.stamp_ns + round(seconds * SECOND)
    return replace(observation, stamp_ns=stamp_ns, frames=frames)


@pytest.mark.parametrize("seed", range(300_010, 300_013))
def test_policy_holds_when_target_is_absent_among_same_color_objects(fresh, seed):
    episode, moves = SimEpisode(EpisodeConfig("place", "unseen"), seed), []
    episode.task.world.data.joint(episode.task.task_objects[0].body).qpos[:3] = 2.5, 2.5, -0.7
    mujoco.mj_forward(episode.task.world.model, episode.task.world.data)
    episode.time_limit = 1.5
    run(fresh, episode, lambda chunk: moves.append(len(chunk.times)) or chunk)
    assert not any(moves)
    assert fresh.policy.hold_reason == HoldReason.TARGET_NOT_FOUND


@pytest.mark.parametrize(
    ("seed", "hue_degrees", "saturation"),
    [(300_020, 30, 1), (300_021, 30, 0.8), (300_022, 325, 1), (300_023, 0, 0.3)],
    ids=["orange", "pale orange", "magenta", "pink"],
)
def test_policy_holds_when_only_similar_color_is_present(fresh, seed, hue_degrees, saturation):
    episode, step_counts = SimEpisode(EpisodeConfig("place", "unseen"), seed), []
    model = episode.task.world.model
    geom_index = model.body(episode.task.task_objects[0].body).geomadr[0]
    model.geom_rgba[geom_index, :3] = colorsys.hsv_to_rgb(hue_degrees / 360, saturation, 0.9)
    episode.time_limit = 0.5
    run(fresh, episode, lambda chunk: step_counts.append(len(chunk.times)) or chunk)
    assert step_counts == [0] * 5
    assert fresh.policy.hold_reason == HoldReason.TARGET_NOT_FOUND


@pytest.mark.parametrize(
    ("text", "expected_indices"),
    [
        ("put the blue cube in the tray", [0]),  # the tray is blue too
        ("collect the green cubes", [0, 2]),
        ("stack the blue cube on the purple cube", [0, 1]),
        ("put the cube that matches the card in the tray", []),
        ("open the drawer", []),
    ],
)
def test_target_colors_cover_only_named_objects(stack, text, expected_indices):
    colors = stack.policy.interpreter.read_instruction(text).encoding.target_colors
    assert colors.any(1).nonzero().flatten().tolist() == expected_indices


def test_policy_holds_on_black_image_with_valid_depth(fresh, first):
    assert len(fresh(first).times) > 0
    fresh.reset()
    assert len(fresh(later(first, 1, color=np.zeros_like(first.frames[0].color))).times) == 0


def test_policy_tracks_occluded_waypoint_only_within_memory_window(fresh, first):
    fresh(first)
    acts = [len(fresh(later(first, 0.6 * n, depth=None)).times) > 0 for n in range(1, 21)]
    assert acts == [True] * 16 + [False] * 4
    fresh(later(first, 13))
    fresh.reset()
    assert len(fresh(later(first, 13.1, depth=None)).times) == 0


def test_policy_retries_after_empty_grasp(fresh):
    episode, narrowest = SimEpisode(EpisodeConfig("place", "unseen"), 300_001), []
    world, cube = episode.task.world, episode.task.task_objects[0].body

    def remove_object(chunk):
        if world.width < 0.07 and not narrowest:
            world.data.joint(cube).qpos[:2] += 0.06 * np.array(
                [np.cos(world.hand_yaw), np.sin(world.hand_yaw)]
            )
        narrowest.extend([world.width] if world.width < 0.07 else [])
        return chunk

    assert run(fresh, episode, remove_object)
    assert min(narrowest) < 0.02


def test_policy_stays_latched_after_scene_reset(fresh):
    episode, moves = SimEpisode(EpisodeConfig("place", "unseen"), 300_002), []
    task = episode.task
    cube = episode.task.world.data.joint(episode.task.task_objects[0].body)
    start, task.check_success = cube.qpos.copy(), lambda: False

    def reset(chunk):
        if fresh.policy.is_latched or moves:
            fresh.policy.set_instruction(PLACE.upper() + ".")
            assert moves or task.is_done()
            cube.qpos[:] = start
            moves.append(len(chunk.times))
        return chunk if len(moves) < 15 else None

    run(fresh, episode, reset)
    assert moves == [0] * 15
    assert fresh.policy.hold_reason == HoldReason.DONE


@pytest.mark.parametrize("while_carrying", [False, True])
def test_policy_switches_instruction_without_dropping_object(fresh, while_carrying):
    episode = SimEpisode(EpisodeConfig("order", "unseen"), 300_003)
    task, (red, green, _) = episode.task, episode.task.task_objects
    expected_kind = task.targets = [red, green] if while_carrying else [green]

    def switch(chunk):
        if fresh.policy.is_carrying if while_carrying else task.elapsed > 0.5:
            fresh.policy.set_instruction("put the green cube in the tray")
        return None if fresh.policy.is_latched else chunk

    run(fresh, episode, switch)
    assert task.get_bodies_in_tray() == {thing.body for thing in expected_kind}


def test_policy_recovers_from_non_finite_output(fresh, first):
    fresh(first)
    fresh.policy.state.summaries[:] = np.nan
    assert len(fresh(later(first, 0.1)).times) == 0
    assert len(fresh(later(first, 0.2)).times) > 0


def test_policy_trained_without_gripper_motion_keeps_gripper_width(model, first):
    model = replace(model, config=model.config.model_copy(update={"moves_gripper": False}))
    assert set(create_pipeline(model, 1, choose_runtime("pytorch"), PLACE)(first).widths) == {0.04}


def test_policy_keeps_grasp_while_grip_settles(fresh, demonstrations):
    for observation in Recording(find_bags([demonstrations])[0]):
        fresh(observation)
        if observation.hand.width < 0.041:
            break
    tokens = fresh.vision(replace(observation, stamp_ns=observation.stamp_ns + 1))
    for width in np.linspace(0.01, 0.06, 11):
        for rate in np.linspace(-0.1, 0.02, 13):
            hand = replace(tokens.hand, width=width, width_rate=rate)
            assert fresh.policy(replace(tokens, hand=hand)).widths[0] < 0.03, (width, rate)
