"""The `perception` command line."""
