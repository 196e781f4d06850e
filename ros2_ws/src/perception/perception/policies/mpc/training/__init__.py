"""Trains the planner's world model from unlabelled recordings."""
