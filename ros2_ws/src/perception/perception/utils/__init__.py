"""Utilities for files, processes, memory, timing and downloads."""
