import pytest

from perception.config.rig import load_rig
from perception.sim.scene import GRIP_FORCE
from perception.sim.tasks import get_task
from perception.types import SECOND


def run_gripper(world, width):
    world.target_width = width
    for _ in range(60):
        world.step_until(world.now_ns + SECOND // 50)


def test_fingers_hold_object_with_full_force_and_follow_free_widths():
    world = get_task("goal-place")(load_rig(), 0, SECOND).world
    try:
        cube_width = world.width
        world.data.ctrl[7] = cube_width / 2 - 0.001
        run_gripper(world, cube_width - 0.004)
        assert world.data.actuator_force[7] == pytest.approx(-GRIP_FORCE, rel=0.05)
        assert world.width == pytest.approx(cube_width, abs=0.002)
        for width in (0.08, 0.03, 0, 0.05):
            run_gripper(world, width)
            assert world.width == pytest.approx(width, abs=0.001)
    finally:
        world.close()
