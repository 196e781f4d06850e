"""With this directory on PYTHONPATH, the `simulator` node renders at 10 Hz instead of 30 Hz."""

import sys

if "simulator" in sys.orig_argv:
    from perception.nodes import simulator

    simulator._FRAME_RATE //= 3
