"""Recordings, videos and goal images as model inputs, and the feature cache."""
