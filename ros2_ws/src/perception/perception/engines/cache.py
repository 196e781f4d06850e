"""On-disk cache of built engines, keyed by all of their dependencies."""

import hashlib
from collections.abc import Callable
from pathlib import Path

from perception.engines.network import Network
from perception.utils.cache import CHECKSUM_SUFFIX, compute_checksum, ensure_cache_entry
from perception.utils.files import get_cache_directory


def get_or_build_file(
    network: Network, suffix: str, platform: str, build: Callable[[], bytes]
) -> Path:
    """Returns the cached file's path. Calls `build` if the file is missing or corrupt.

    Args:
        platform: The runtime version and the hardware that the file is specific to.
    """
    key = hashlib.sha256(f"{network.digest} {platform}".encode()).hexdigest()[:16]
    path = get_cache_directory("engines") / f"{network.name}-{key}{suffix}"
    ensure_cache_entry([path], lambda temporary_path: temporary_path.write_bytes(build()))
    return path


def is_cached_engine(path: Path) -> bool:
    """Whether `path` is a copy of a file that was built into this cache."""
    checksum_files = get_cache_directory("engines").glob(f"*{path.suffix}{CHECKSUM_SUFFIX}")
    return path.is_file() and compute_checksum(path) in map(Path.read_bytes, checksum_files)
