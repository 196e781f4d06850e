# An FR3 and a ZED, as zed.launch.py starts it: with publish_tf:=false, so that you can publish the
# pose of zed_camera_link. Before zed-ros2-wrapper 5.1, colour is rgb/image_rect_color.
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
    color: /zed/zed_node/rgb/color/rect/image
    depth: /zed/zed_node/depth/depth_registered
    # TF, an easy_handeye2 file, or `translation` and `rotation_xyzw`.
    pose: tf
