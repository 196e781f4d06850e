"""LeRobot data sets: reading versions 2.0, 2.1 and 3.0, and writing 3.0."""
