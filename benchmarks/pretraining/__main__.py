"""`make bench-pretraining`. Results are cached in `directory`, so that a run can resume."""

import argparse
from pathlib import Path

from benchmarks.pretraining import encoders, trunks
from perception.utils.allocator import reuse_large_buffers

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=("encoders", "trunks"))
    parser.add_argument("directory", type=Path)
    parser.add_argument(
        "--shelf", type=Path, nargs=2, metavar=("BAG", "MASKS"), help="to score `track` on"
    )
    arguments = parser.parse_args()
    reuse_large_buffers()
    if arguments.table == "encoders":
        encoders.compare_encoders(arguments.directory.absolute(), arguments.shelf)
    else:
        trunks.compare_trunks(arguments.directory.absolute())
