"""The FR3, the Panda and the Franka Hand, from their published dimensions and limits."""

from dataclasses import replace
from functools import cache

import numpy as np
from safetensors.numpy import load_file
from scipy.spatial.transform import Rotation

from perception.geometry import make_pose
from perception.robots.gripper_model import FingerJoint, GripperModel
from perception.robots.robot_model import CollisionGroups, JointLimits, RobotModel
from perception.robots.shapes import PartShape
from perception.utils.files import get_resource_path

# A table for each field of `PartShape`. Its last column is the part: links 0 to 7, then the hand.
SHAPE_FILE = "models/arm/shape.safetensors"
_HAND_PART_INDEX = 8

# Modified Denavit-Hartenberg parameters (a, d, alpha in degrees), the same for both arms.
_DH = [
    (0, 0.333, 0),
    (0, 0, -90),
    (0, 0.316, 90),
    (0.0825, 0, 90),
    (-0.0825, 0.384, -90),
    (0, 0, 90),
    (0.088, 0, 90),
]


@cache
def _load_part_shapes() -> list[PartShape]:
    arrays = load_file(get_resource_path(SHAPE_FILE))
    tables = [arrays[name].astype(float) for name in PartShape._fields]
    return [
        PartShape(*(rows[rows[:, -1] == part, :-1] for rows in tables))
        for part in range(_HAND_PART_INDEX + 1)
    ]


def _load_link_shapes() -> list[PartShape]:
    return _load_part_shapes()[:_HAND_PART_INDEX]


def _load_hand_shape() -> PartShape:
    return _load_part_shapes()[_HAND_PART_INDEX]


FRANKA_HAND = GripperModel(
    name="franka_hand",
    max_width=0.08,
    min_grasp_width=0.008,
    joints=tuple(
        FingerJoint(f"finger_joint{number}", open=0.04, closed=0, max_width=0.08)
        for number in (1, 2)
    ),
    mount_pose=make_pose((0, 0, 0), Rotation.from_euler("z", -45, degrees=True)),
    tcp_offset=0.1034,
    palm_offset=0.066,
    fingertip_overhang=0.009,
    finger_breadth=0.024,
    finger_thickness=0.025,
    fingertip_box=((-0.0088, 0, 0.0945), (0.0088, 0.0145, 0.1123)),
    body_radius=0.105,
    load_body_shape=_load_hand_shape,
)

FR3 = RobotModel(
    name="fr3",
    joint_names=tuple(f"joint{number}" for number in range(1, 8)),
    limits=JointLimits(
        lower=np.array([-2.7437, -1.7837, -2.9007, -3.0421, -2.8065, 0.5445, -3.0159]),
        upper=np.array([2.7437, 1.7837, 2.9007, -0.1518, 2.8065, 4.5169, 3.0159]),
        velocity=np.array([2.62, 2.62, 2.62, 2.62, 5.26, 4.18, 5.26]),
        acceleration=np.full(7, 10.0),
        jerk=np.full(7, 5000.0),
        velocity_taper=np.array(
            [
                [12, 5.17, 7, 8, 34, 11, 34],
                [0.3, 0.2, 0.2, 0.3, 0.35, 0.35, 0.35],
                [-2.7501, -1.7918, -2.9065, -3.0481, -2.8101, 0.54092, -3.0196],
                [2.7501, 1.7918, 2.9065, -0.1458, 2.8101, 4.5205, 3.0196],
            ]
        ),
    ),
    home=np.array([0, -np.pi / 4, 0, -3 * np.pi / 4, 0, np.pi / 2, np.pi / 4]),
    joint_origins=np.stack(
        [
            make_pose((a, 0, 0), Rotation.from_euler("x", alpha, degrees=True))
            @ make_pose((0, 0, d))
            for a, d, alpha in _DH
        ]
    ),
    flange_pose=make_pose((0, 0, 0.107)),
    max_reach=1.3,
    collision_groups=CollisionGroups(
        fixed_part_count=2,
        base_parts=(0, 1, 2),
        wrist_parts=(5, 6, 7, _HAND_PART_INDEX),
        forearm_parts=(3, 4, 5),
        wrist_joint_index=5,
        min_wrist_angle=0.7,
    ),
    load_link_shapes=_load_link_shapes,
    gripper=FRANKA_HAND,
)

# It has the FR3's kinematics, and uses the FR3's shape.
PANDA = replace(
    FR3,
    name="panda",
    limits=JointLimits(
        lower=np.array([-2.8973, -1.7628, -2.8973, -3.0718, -2.8973, -0.0175, -2.8973]),
        upper=np.array([2.8973, 1.7628, 2.8973, -0.0698, 2.8973, 3.7525, 2.8973]),
        velocity=np.array([2.175, 2.175, 2.175, 2.175, 2.61, 2.61, 2.61]),
        acceleration=np.array([15, 7.5, 10, 12.5, 15, 20, 20]),
        jerk=np.array([7500.0, 3750, 5000, 6250, 7500, 10000, 10000]),
    ),
)
