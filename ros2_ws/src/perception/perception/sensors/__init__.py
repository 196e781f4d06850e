"""Sensor synchronisation, depth registration and health checks."""
