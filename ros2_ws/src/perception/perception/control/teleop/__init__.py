"""Teleoperation: from input devices to the operator's action chunks."""
