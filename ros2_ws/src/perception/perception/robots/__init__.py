"""Robot models: kinematics, limits and collision geometry."""
