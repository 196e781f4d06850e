"""Training of the dense policy."""
