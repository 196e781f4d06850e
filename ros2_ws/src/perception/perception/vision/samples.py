"""Real images as observations, for engine parity checks and pipeline warm-up."""

from functools import cache

import cv2
import numpy as np

from perception.geometry import make_look_at_pose
from perception.intrinsics import Intrinsics
from perception.robots.registry import DEFAULT_ROBOT_MODEL
from perception.types import DEFAULT_STEP_SECONDS, SECOND, EndEffectorState, Frame, Observation
from perception.utils.files import get_resource_path

_START_TIME = -1e6  # seconds; the samples expire from the memory bank before the first real frame
_INTRINSICS = Intrinsics(640, 480, 615.0, 615.0, 319.5, 239.5)
_CAMERA_POSE = make_look_at_pose((1.1, 0.3, 0.7), (0.5, 0, 0))


@cache
def load_sample_observations(camera_count: int) -> list[Observation]:
    """Pairs each image with the depth of a table plane in front of the arm."""
    files = sorted(get_resource_path("models/samples").glob("*.jpg"))
    images = [np.asarray(cv2.imread(str(file), cv2.IMREAD_COLOR_RGB)) for file in files]
    table_depth = (
        -1000 * _CAMERA_POSE[2, 3] / (_INTRINSICS.compute_all_rays() @ _CAMERA_POSE[2, :3])
    ).astype(np.uint16)
    robot = DEFAULT_ROBOT_MODEL  # any plausible state will do, so the rig does not matter
    hand = EndEffectorState(robot.forward_kinematics(robot.home), robot.gripper.max_width, 0.0)
    observations = []
    for index in range(len(images)):
        stamp_ns = round((_START_TIME + index * DEFAULT_STEP_SECONDS) * SECOND)
        colors = (images * camera_count)[index : index + camera_count]
        frames = tuple(
            Frame(table_depth, 0.001, _INTRINSICS, _CAMERA_POSE, color, stamp_ns)
            for color in colors
        )
        observations.append(Observation(stamp_ns, frames, hand))
    return observations
