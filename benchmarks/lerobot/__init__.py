"""Data exchange with the `lerobot` package, which runs in the environment build/act."""
