"""Thin ROS 2 lifecycle nodes over the stages. Only this package imports rclpy."""
