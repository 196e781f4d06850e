"""ROS 2 messages, images, TF and rosbag2, without rclpy."""
