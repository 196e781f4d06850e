"""One module per command, each with `add_arguments(parser)` and `run(arguments)`.

`run` returns the exit code, or None for 0. It imports heavy packages itself, so `--help` is fast.
"""
