"""History-and-order pre-training: a policy's trunk from instructions and trajectories."""
