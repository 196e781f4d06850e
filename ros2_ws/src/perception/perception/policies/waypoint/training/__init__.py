"""Demonstrations to a policy, with a module for teaching each of its parts."""
