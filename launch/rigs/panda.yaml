# A Panda and a RealSense, as realsense.launch.py starts it. franka_ros2 cannot drive a Panda: run a
# Jazzy ros2_control driver built on libfranka 0.9.2, and change the arm's names here to that driver's.
robot: panda
base_frame: fer_link0
joint_states: [/franka/joint_states, /franka_gripper/joint_states]
wrench: /franka_robot_state_broadcaster/external_wrench_in_base_frame
controller:
  type: joint_trajectory
  topic: /fer_arm_controller/joint_trajectory
gripper:
  type: franka_hand
  topic: /franka_gripper
# Where the point between the fingertips may go, in metres. Set it for your own table.
workspace:
  min: [0.25, -0.35, 0.015]
  max: [0.7, 0.35, 0.6]
cameras:
  front:
    color: /camera/camera/color/image_raw
    depth: /camera/camera/aligned_depth_to_color/image_raw
    # TF, an easy_handeye2 file, or `translation` and `rotation_xyzw`.
    pose: tf
