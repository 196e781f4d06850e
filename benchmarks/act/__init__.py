"""The waypoint policy against LeRobot's ACT, with the same demonstrations and the same CPU time."""
