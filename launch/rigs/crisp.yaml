# An FR3 under CRISP's Cartesian controller, and a RealSense, as realsense.launch.py starts it.
robot: fr3
base_frame: fr3_link0
joint_states: [/franka/joint_states, /franka_gripper/joint_states]
wrench: /franka_robot_state_broadcaster/external_wrench_in_base_frame
controller:
  type: crisp
  topic: /target_pose
  name: cartesian_controller
# A compliant arm has a larger tracking error.
max_lag: 0.35
gripper:
  type: franka_hand
  topic: /franka_gripper
# Where the point between the fingertips may go, in metres. Set it for your own table.
workspace:
  min: [0.25, -0.35, 0.015]
  max: [0.7, 0.35, 0.6]
# The table's height, what the hand carries, and where no part of the arm may go.
table: 0.0
tool:
  offset: [0, 0, 0]
  shapes:
    camera: {min: [0.03, -0.045, -0.1], max: [0.08, 0.045, -0.06]}
keep_out:
  monitor: {min: [0.1, 0.5, 0.0], max: [0.7, 0.6, 0.6]}
cameras:
  front:
    color: /camera/camera/color/image_raw
    depth: /camera/camera/aligned_depth_to_color/image_raw
    # TF, an easy_handeye2 file, or `translation` and `rotation_xyzw`.
    pose: tf
