from contextlib import closing

import numpy as np

from perception.config.rig import load_rig
from perception.geometry import transform_points
from perception.sensors.depth_geometry import project_points
from perception.sim.rendering import INTRINSICS
from perception.sim.scene_replay import SceneReplay, SceneState
from perception.sim.tasks import get_task


def render_camera_image(rig):
    task = get_task("place")(rig, 7000, 0)
    with closing(task.world) as world:
        state = SceneState.from_json(SceneState.from_world(world, 7000, "fixed").to_json())
        cube = world.data.body(task.task_objects[0].body).xpos.copy()
        return world.capture_rgbd("front")[0], state, cube


def test_replay_shows_same_scene_and_leaves_camera_images_unchanged():
    rig = load_rig()
    before, state, cube = render_camera_image(rig)
    with closing(SceneReplay("place", rig, 7000, "fixed")) as replay:
        image, view = replay.render_state(state)
        warped = replay.warp_camera_image(before)
    points = transform_points(np.linalg.inv(view.pose), cube[None])
    ((column, row),) = project_points(view.intrinsics, points)[0].round().astype(int)
    assert view.intrinsics.fx < INTRINSICS.fx
    for red, green, _ in (image[row, column], warped[row, column]):
        assert red > 2 * int(green)
    np.testing.assert_array_equal(render_camera_image(rig)[0], before)
