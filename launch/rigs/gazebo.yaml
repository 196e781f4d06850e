# The FR3 in Gazebo. Every name lies in the namespace, so nothing here can reach a real arm.
simulated: true
simulator: gazebo
clock: simulated
namespace: gazebo
robot: fr3
base_frame: fr3_link0
joint_states: joint_states
controller:
  type: joint_trajectory
  topic: fr3_arm_controller/joint_trajectory
gripper:
  type: topic
  topic: gripper/width
workspace:
  min: [0.2, -0.4, 0.005]
  max: [0.8, 0.4, 0.6]
speed: 0.35
cameras:
  front:
    color: camera/color/image_raw
    depth: camera/aligned_depth_to_color/image_raw
    # One of the views that the shipped policy never trained on.
    pose:
      translation: [1.0379, 0.4024, 0.6918]
      rotation_xyzw: [0.413675, 0.826091, -0.342178, -0.17135]
