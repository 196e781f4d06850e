# For franka_bringup's `controllers_yaml` with use_fake_hardware:=true. Not for a real arm.
/**:
  controller_manager:
    ros__parameters:
      update_rate: 1000
      joint_state_broadcaster:
        type: joint_state_broadcaster/JointStateBroadcaster
      # Not fr3_arm_controller, so that rigs/fake_hardware.yaml does not reach an arm under fr3.yaml.
      fake_arm_controller:
        type: joint_trajectory_controller/JointTrajectoryController

  fake_arm_controller:
    ros__parameters:
      joints: [fr3_joint1, fr3_joint2, fr3_joint3, fr3_joint4, fr3_joint5, fr3_joint6, fr3_joint7]
      # The mock hardware copies each command to its state, so effort commands move no joint.
      command_interfaces: [position]
      state_interfaces: [position, velocity]
      interpolate_from_desired_state: true
      allow_nonzero_velocity_at_trajectory_end: false
