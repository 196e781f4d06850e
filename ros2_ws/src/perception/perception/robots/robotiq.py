"""The Robotiq 2F-85 on its 11 mm coupling, from robotiq_description's collision meshes."""

from perception.geometry import make_pose
from perception.robots.gripper_model import FingerJoint, GripperModel
from perception.robots.shapes import PartShape


def _load_body_shape() -> PartShape:
    return PartShape.from_boxes(
        ((-0.0375, -0.0425, 0), (0.0375, 0.0425, 0.101)),
        ((-0.018, 0.0425, 0.055), (0.018, 0.077, 0.101)),
        ((-0.018, -0.077, 0.055), (0.018, -0.0425, 0.101)),
    )


# Its fingers move along the flange's y. For another mounting, see launch/rigs/robotiq.yaml.
ROBOTIQ_2F85 = GripperModel(
    name="robotiq_2f85",
    max_width=0.085,
    min_grasp_width=0.0085,
    joints=(FingerJoint("robotiq_85_left_knuckle_joint", open=0, closed=0.7929, max_width=0.085),),
    mount_pose=make_pose((0, 0, 0)),
    tcp_offset=0.155,
    palm_offset=0.101,
    fingertip_overhang=0.019,
    finger_breadth=0.036,
    finger_thickness=0.034,
    fingertip_box=((-0.011, 0, 0.136), (0.011, 0.007, 0.174)),
    body_radius=0.08,
    load_body_shape=_load_body_shape,
)
