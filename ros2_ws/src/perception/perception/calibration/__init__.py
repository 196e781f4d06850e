"""Hand-eye calibration, verification of camera poses and detection of camera motion."""
