# An FR3 with a Robotiq 2F-85 on its 11 mm coupling, and a RealSense.
robot: fr3
base_frame: fr3_link0
# Start the gripper's driver in the namespace /robotiq, apart from the arm's controller manager.
joint_states: [/franka/joint_states, /robotiq/joint_states]
wrench: /franka_robot_state_broadcaster/external_wrench_in_base_frame
controller:
  type: joint_trajectory
  topic: /fr3_arm_controller/joint_trajectory
gripper:
  # `gripper_command` for position_controllers/GripperActionController.
  type: parallel_gripper_command
  topic: /robotiq/robotiq_gripper_controller/gripper_cmd
  force: 40
gripper_joint: {name: robotiq_85_left_knuckle_joint, open: 0, closed: 0.7929, max_width: 0.085}
# From robotiq_description's collision meshes. z points out of the flange; the fingers move along y.
gripper_geometry:
  yaw: 0  # radians about the flange's z. Set it to how the coupling is bolted on.
  tcp_offset: 0.155
  fingertip_overhang: 0.019
  finger_breadth: 0.036
  finger_thickness: 0.034
  body:
    housing: {min: [-0.0375, -0.0425, 0], max: [0.0375, 0.0425, 0.101]}
    left_knuckle: {min: [-0.018, 0.0425, 0.055], max: [0.018, 0.077, 0.101]}
    right_knuckle: {min: [-0.018, -0.077, 0.055], max: [0.018, -0.0425, 0.101]}
# Where the point between the fingertips may go, in metres. Set it for your own table.
workspace:
  min: [0.25, -0.35, 0.025]
  max: [0.7, 0.35, 0.6]
cameras:
  front:
    color: /camera/camera/color/image_raw
    depth: /camera/camera/aligned_depth_to_color/image_raw
    pose: tf
