# For franka_bringup's `controllers_yaml`. The gains are those of franka_fr3_moveit_config.
/**:
  controller_manager:
    ros__parameters:
      update_rate: 1000
      thread_priority: 98
      # The robot sets the cycle. A manager that sleeps after an overrun skips a command, which can
      # trigger a reflex.
      overruns:
        manage: false
        print_warnings: false
      joint_state_broadcaster:
        type: joint_state_broadcaster/JointStateBroadcaster
      franka_robot_state_broadcaster:
        type: franka_robot_state_broadcaster/FrankaRobotStateBroadcaster
      fr3_arm_controller:
        type: joint_trajectory_controller/JointTrajectoryController
      cartesian_controller:
        type: crisp_controllers/CartesianController
      gravity_compensation_example_controller:
        type: franka_example_controllers/GravityCompensationExampleController

  # For hand guiding: it commands zero torque, and the robot adds gravity compensation.
  gravity_compensation_example_controller:
    ros__parameters:
      robot_type: fr3

  fr3_arm_controller:
    ros__parameters:
      joints: [fr3_joint1, fr3_joint2, fr3_joint3, fr3_joint4, fr3_joint5, fr3_joint6, fr3_joint7]
      command_interfaces: [effort]
      state_interfaces: [position, velocity]
      # Each trajectory goes on from the last one's command. From the measurement, it would jerk.
      interpolate_from_desired_state: true
      allow_nonzero_velocity_at_trajectory_end: false
      gains:
        fr3_joint1: {p: 600.0, d: 30.0, i: 0.0}
        fr3_joint2: {p: 600.0, d: 30.0, i: 0.0}
        fr3_joint3: {p: 600.0, d: 30.0, i: 0.0}
        fr3_joint4: {p: 600.0, d: 30.0, i: 0.0}
        fr3_joint5: {p: 250.0, d: 10.0, i: 0.0}
        fr3_joint6: {p: 150.0, d: 10.0, i: 0.0}
        fr3_joint7: {p: 50.0, d: 5.0, i: 0.0}

  cartesian_controller:
    ros__parameters:
      joints: [fr3_joint1, fr3_joint2, fr3_joint3, fr3_joint4, fr3_joint5, fr3_joint6, fr3_joint7]
      # The supervisor sends this frame's pose, whatever the rig's tool.
      end_effector_frame: fr3_hand_tcp
      # Before CRISP 1.3.0, the world-frame Jacobian does not match the frame of the pose error.
      use_local_jacobian: true
      nullspace:
        stiffness: 5.0
        # 2 * sqrt(stiffness). CRISP up to at least 2.2.0 applies its default of -1, which is unstable.
        damping: 4.5
