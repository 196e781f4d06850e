# A rehearsal: franka_ros2 with use_fake_hardware:=true and controllers/fake_hardware.yaml, and a
# RealSense, as realsense.launch.py starts it. It disables safety checks: not for a real arm.
robot: fr3
base_frame: fr3_link0
joint_states: [/franka/joint_states, /franka_gripper/joint_states]
# Fake hardware has no state broadcaster and no gripper actions.
wrench: none
gripper:
  type: none
controller:
  type: joint_trajectory
  topic: /fake_arm_controller/joint_trajectory
workspace:
  min: [0.25, -0.35, 0.015]
  max: [0.7, 0.35, 0.6]
# The camera's points have no fixed relation to an arm that does not exist.
stop_for_obstacles: false
cameras:
  front:
    color: /camera/camera/color/image_raw
    depth: /camera/camera/aligned_depth_to_color/image_raw
    # 0.7 m above the table, looking down at the workspace. No arm is in view to verify it against.
    pose:
      translation: [1.0379, 0.4024, 0.6918]
      rotation_xyzw: [0.413675, 0.826091, -0.342178, -0.17135]
    verify_pose: false
