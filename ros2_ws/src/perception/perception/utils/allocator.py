"""glibc allocator settings that avoid page faults on frame-sized buffers."""

import ctypes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def reuse_large_buffers() -> None:
    """Make glibc retain large freed blocks. By default it returns them to the kernel, so the next
    frame incurs a page fault for every 4 KiB."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # glibc's maximum
    libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def prefault_heap() -> None:
    """Page in heap memory for the first frame's buffers before that frame arrives."""
    bytearray(24 << 20)
