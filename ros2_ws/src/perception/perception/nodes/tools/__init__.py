"""The commands that monitor or control a running stack from a node of their own."""
