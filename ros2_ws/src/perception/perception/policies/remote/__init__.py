"""A policy in another process, behind openpi's websocket protocol."""
