"""The rig file and calibration files."""
