"""Replay, closed-loop scoring and reports."""
