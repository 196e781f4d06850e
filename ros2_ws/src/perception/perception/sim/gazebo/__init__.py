"""The same tasks in Gazebo, with its own physics and renderer."""
