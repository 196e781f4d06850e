"""A scripted operator with a gamepad, for the teleoperation and correction benchmarks."""
