"""Policies and planners, and the instruction handling that they share."""
