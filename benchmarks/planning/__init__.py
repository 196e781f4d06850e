"""Planner benchmarks: speed against other planners, and ablations."""
