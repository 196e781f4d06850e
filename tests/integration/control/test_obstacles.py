"""The obstacle map on rendered depth, and the supervisor's response to its points."""

from dataclasses import replace

import mujoco
import numpy as np
import pytest
from benchmarks.obstacles import move_cylinder, register_task, run_with_cylinder

from perception.config.calibration_files import ExtrinsicsConfig
from perception.config.rig import load_rig
from perception.control import conversions
from perception.control.depth_sampling import compute_depth_gaps, sample_depth
from perception.control.obstacle_map import ObstacleMap, Obstacles
from perception.errors import InputError
from perception.geometry import make_look_at_pose, make_pose
from perception.robots.distance_field import get_distance_field
from perception.robots.franka import FR3
from perception.ros_io.messages import pack_message
from perception.sim.rendering import INTRINSICS
from perception.sim.tasks import TASKS
from perception.types import SECOND, ActionChunk, EndEffectorState, Frame, Observation
from support.sensor_data import CAMERA_INTRINSICS, T0
from support.supervisor_harness import HOME, SupervisorHarness, make_constant_policy

CAMERA_POSE = make_look_at_pose((1.4, 0, 0.45), (0.3, 0, 0.35))
HIDDEN = (0, 0, -2)


class Scene:
    """The arm, a cylinder and a camera that faces the arm."""

    def __init__(self):
        rig = load_rig()
        camera = rig.cameras["front"].model_copy(
            update={"pose": ExtrinsicsConfig.from_pose(CAMERA_POSE)}
        )
        self.rig = rig.model_copy(update={"cameras": {"front": camera}})
        self.world = TASKS[register_task("place")](self.rig, 7000, T0).world

    def reset(self):
        self.map, self.stamp_ns = ObstacleMap(self.rig), T0

    def observe_obstacles(
        self, position=HIDDEN, q=FR3.home, seconds=0.1, width=0.08, is_enabled=True
    ):
        """The obstacles above the objects on the table."""
        model, data = self.world.model, self.world.data
        data.qpos[:7] = q
        move_cylinder(model, data, position, (0, 0, 1))
        mujoco.mj_camlight(model, data)
        self.stamp_ns += round(seconds * SECOND)
        color, depth = self.world.capture_rgbd("front")
        frame = Frame(depth, 0.001, INTRINSICS, CAMERA_POSE, color, self.stamp_ns, q)
        observation = Observation(
            self.stamp_ns, (frame,), EndEffectorState(FR3.forward_kinematics(q), width, 0.0)
        )
        _, points, is_intruder = self.map.update(observation, is_enabled)
        return Obstacles(0, points[points[:, 2] > 0.1], is_intruder[points[:, 2] > 0.1])


@pytest.fixture(scope="module")
def shared_scene():
    scene = Scene()
    yield scene
    scene.world.close()


@pytest.fixture
def scene(shared_scene):
    shared_scene.reset()
    return shared_scene


def make_plate(centre, normal_axis, half_size=0.1):
    offsets = np.linspace(-half_size, half_size, round(200 * half_size) + 1)
    grid = np.stack(np.meshgrid(offsets, offsets), -1).reshape(-1, 2)
    return centre + np.insert(grid, normal_axis, 0, axis=1)


def compute_min_distance(harness, points):
    field = get_distance_field(FR3)
    poses = FR3.compute_part_poses(np.array(harness.path[::20]))
    return min(field.find_proximity(x, points, 0.1).distances.min(initial=1) for x in poses)


def test_distance_field_agrees_with_a_brute_force_search():
    rng, surface = (
        np.random.default_rng(0),
        FR3.compute_surface_points(FR3.home, True)[0],
    )
    points = HOME[:3, 3] + rng.uniform(-0.15, 0.15, (300, 3))
    pairs = get_distance_field(FR3).find_proximity(FR3.compute_part_poses(FR3.home), points, 0.2)
    distances = np.full(len(points), np.inf)
    np.minimum.at(distances, pairs.point_indices, pairs.distances.astype(float))
    expected = np.array([np.linalg.norm(surface - point, axis=1).min() for point in points])
    errors = (distances - expected)[(distances > 0.005) & (expected < 0.07)]
    assert len(errors) > 50
    assert np.percentile(np.abs(errors), 95) < 0.006


def test_map_contains_both_sides_of_cylinder_and_excludes_arm(scene):
    assert len(scene.observe_obstacles().points) == 0
    offsets = scene.observe_obstacles((0.6, 0.2, 0.3)).points[:, :2] - (0.6, 0.2)
    assert np.percentile(np.linalg.norm(offsets, axis=1), [5, 95]) == pytest.approx(0.04, abs=0.015)
    assert offsets[:, 0].min() < -0.03 < 0.03 < offsets[:, 0].max()
    scene.observe_obstacles()
    assert len(scene.observe_obstacles(seconds=0.5).points) < 3


@pytest.mark.parametrize(("frame_count", "is_remembered"), [(1, False), (2, True)])
def test_persistent_occluded_volume_stays_occupied(scene, frame_count, is_remembered):
    position, retracted_q = (-0.45, 0, 0.6), FR3.home + (1.5, 2.0, 0, 1.2, 0, 0, 0)
    for _ in range(frame_count):
        scene.observe_obstacles(position, retracted_q)
    scene.observe_obstacles(q=FR3.home)
    assert (len(scene.observe_obstacles(seconds=8).points) > 50) == is_remembered
    assert len(scene.observe_obstacles(seconds=3).points) == 0


def test_only_an_object_that_appears_while_enabled_is_an_intruder(scene):
    for _ in range(6):  # most of its background is out of the camera's range
        scene.observe_obstacles()
    assert scene.observe_obstacles((0.6, 0.2, 0.3)).is_intruder.mean() > 0.8
    assert not scene.observe_obstacles((0.6, 0.2, 0.3), is_enabled=False).is_intruder.any()
    assert not scene.observe_obstacles((0.6, 0.2, 0.3)).is_intruder.any()


def test_held_object_is_no_obstacle_until_it_is_released(scene):
    position = HOME[:3, 3] - (0, 0, 0.18)

    def count_near_points(width):
        points = scene.observe_obstacles(position, width=width).points
        return (np.linalg.norm(points - HOME[:3, 3], axis=1) < 0.15).sum()

    assert count_near_points(0.08) > 50
    assert count_near_points(0.07) < 3  # fewer than the supervisor stops for
    assert count_near_points(0.08) > 50


def test_flying_pixels_are_dropped_and_edges_kept():
    depth = np.full((48, 64), 500, np.uint16)
    depth[:, 30], depth[:, 31:] = 750, 1000
    sampled = sample_depth(Frame(depth, 0.001, CAMERA_INTRINSICS, np.eye(4), depth, T0), 1)
    np.testing.assert_allclose(sampled[5, 28:31], [0.5, np.nan, 1.0])


@pytest.mark.parametrize("fisheye", [False, True])
def test_remembered_point_is_compared_with_its_own_distorted_pixel(fisheye):
    intrinsics = replace(CAMERA_INTRINSICS, distortion=(-0.3, 0.1, 0.0, 0.0), fisheye=fisheye)
    depth = np.full((48, 64), 900, np.uint16)
    depth[3, 60] = 500
    point = 0.5 * intrinsics.compute_rays(np.array([60]), np.array([3]))
    gaps = compute_depth_gaps(
        Frame(depth, 0.001, intrinsics, np.eye(4), depth, T0), np.r_[point, -point]
    )
    np.testing.assert_allclose(gaps, [0, -np.inf], atol=1e-6)


@pytest.mark.parametrize("speed", [0.15, 0.35, 1.0])
def test_arm_slows_then_stops_and_latches_but_may_move_away(speed):
    harness, wall = SupervisorHarness(speed=speed), make_plate(HOME[:3, 3] + (0, 0.35, 0.1), 1, 0.2)
    harness.obstacle_points = wall
    harness.run(3, make_constant_policy((0, 0.38, 0)))
    assert "is approaching an obstacle" in harness.supervisor.reason
    assert 0.04 < compute_min_distance(harness, wall) < 0.06
    speeds = harness.compute_hand_speeds()
    assert speeds[np.flatnonzero(speeds)[-1] - 200] < 0.05 < speeds.max() / 2
    harness.assert_within_limits()

    stopped_q = harness.path[-1]
    harness.run(0.3, make_constant_policy((0, 0, 0)))
    np.testing.assert_array_equal(harness.path[-1], stopped_q)
    harness.supervisor.enable(harness.now)
    harness.run(2, make_constant_policy((0, 0, 0)))
    np.testing.assert_allclose(FR3.forward_kinematics(harness.path[-1]), HOME, atol=0.01)


@pytest.mark.parametrize(("is_intruder", "expected_gap"), [(False, -0.015), (True, 0.07)])
def test_finger_margin_applies_only_to_intruders(is_intruder, expected_gap):
    harness = SupervisorHarness()
    harness.obstacle_points = make_plate(HOME[:3, 3] - (0, 0, 0.2), 2)
    harness.is_intruder = is_intruder
    harness.run(2.5, make_constant_policy((0, 0, -0.3)))
    assert "obstacle" in harness.supervisor.reason
    gap = FR3.forward_kinematics(harness.path[-1])[2, 3] - (HOME[2, 3] - 0.2)
    assert gap == pytest.approx(expected_gap, abs=0.006)


def test_homing_stops_before_an_obstacle():
    harness = SupervisorHarness()
    harness.run(2, make_constant_policy((0.1, 0.3, 0)))
    harness.supervisor.disable("test")
    harness.obstacle_points = wall = make_plate(HOME[:3, 3] + (0.1, 0.1, 0.05), 1, 0.05)
    harness.run(0.3, ActionChunk.make_hold)
    del harness.path[:-1]
    harness.supervisor.start_homing(harness.now)
    harness.run(3, ActionChunk.make_hold)
    assert "obstacle" in harness.supervisor.reason
    assert compute_min_distance(harness, wall) > 0.01


@pytest.mark.parametrize(("seed", "is_static"), [(7000, False), (7001, False), (7002, True)])
def test_arm_stops_without_contact_with_cylinder_in_path(seed, is_static):
    arm_distance, finger_distance, reason = run_with_cylinder(seed, is_static)
    assert "obstacle" in reason
    assert arm_distance > 0
    assert is_static or finger_distance > 0


@pytest.mark.parametrize("point_count", [0, 5])
def test_obstacle_message_round_trips(point_count):
    points = make_pose(np.arange(3.0 * point_count).reshape(-1, 3))[:, :3, 3]
    sent = Obstacles(T0, points, points[:, 0] > 5)
    message = pack_message("/t", conversions.build_obstacle_message(sent, "base"), 0).decode()
    for actual, expected in zip(conversions.read_obstacles(message, "base"), sent, strict=True):
        np.testing.assert_array_equal(actual, expected)
    with pytest.raises(InputError, match="'world'"):
        conversions.read_obstacles(message, "world")
    with pytest.raises(InputError, match="packed float32"):
        conversions.read_obstacles(replace(message, fields=message.fields[:3]), "base")
