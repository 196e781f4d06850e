# An FR3 and an Orbbec, as orbbec.launch.py starts it: with registered depth and host timestamps.
robot: fr3
base_frame: fr3_link0
joint_states: [/franka/joint_states, /franka_gripper/joint_states]
wrench: /franka_robot_state_broadcaster/external_wrench_in_base_frame
controller:
  type: joint_trajectory
  topic: /fr3_arm_controller/joint_trajectory
gripper:
  type: franka_hand
  topic: /franka_gripper
# Where the point between the fingertips may go, in metres. Set it for your own table.
workspace:
  min: [0.25, -0.35, 0.015]
  max: [0.7, 0.35, 0.6]
cameras:
  front:
    color: /camera/color/image_raw
    depth: /camera/depth/image_raw
    # TF, an easy_handeye2 file, or `translation` and `rotation_xyzw`.
    pose: tf
