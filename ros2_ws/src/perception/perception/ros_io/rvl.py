"""RVL, the run-length and delta code for depth (Wilson, 2017)."""

import numpy as np

from perception.errors import InputError
from perception.geometry import Array


def decode_rvl(data: Array, pixel_count: int) -> Array:
    """[pixels] uint16"""
    numbers = _decode_varints(data)
    # The numbers repeat: a count of zeros, a count of values, then that many deltas.
    run_starts, offset, decoded_count = [], 0, 0
    buffer = numbers.data  # indexing this is faster than indexing the array
    while decoded_count < pixel_count and offset + 1 < len(buffer):
        run_starts.append(offset)
        decoded_count += buffer[offset] + buffer[offset + 1]
        offset += 2 + buffer[offset + 1]
    if decoded_count != pixel_count or offset > len(numbers):
        raise InputError("the RVL depth is damaged or truncated")

    is_count = np.zeros(offset, bool)
    is_count[run_starts] = is_count[1:][run_starts] = True
    zigzag = numbers[:offset][~is_count]
    has_value = np.repeat(np.tile([False, True], len(run_starts)), numbers[:offset][is_count])
    depth = np.zeros(pixel_count, np.uint16)
    depth[has_value] = np.cumsum((zigzag >> 1) ^ -(zigzag & 1))
    return depth


def _decode_varints(data: Array) -> Array:
    """Each nibble holds three bits of a number, lowest first; its top bit says that more follow."""
    octets = data[: len(data) // 4 * 4].reshape(-1, 4)[:, ::-1].ravel()  # little-endian words
    nibbles = np.stack([octets >> 4, octets & 15], axis=1).ravel()
    ends = np.flatnonzero(nibbles < 8)
    lengths = np.diff(ends, prepend=-1)
    numbers = nibbles[ends].astype(np.int64)
    longer = np.flatnonzero(lengths > 1)
    for back in range(1, 11):  # a 32-bit number has at most 11 nibbles
        numbers[longer] = numbers[longer] << 3 | nibbles[ends[longer] - back] & 7
        longer = longer[lengths[longer] > back + 1]
    return numbers
