"""Decompression with a bounded output size."""

from collections.abc import Callable, Iterator

from perception.errors import PerceptionError

MAX_RECORD_BYTES = 256 << 20  # one message, or one MCAP chunk

_MAX_RATIO = 300
_BLOCK_BYTES = 4 << 20


class ExpansionLimit:
    """Limits one pass over a file to 256 MiB plus 300 times the compressed bytes so far."""

    def __init__(self, source: object) -> None:
        self._source = source
        self._remaining = MAX_RECORD_BYTES

    def add_sizes(self, compressed: int, decompressed: int) -> None:
        self._remaining += _MAX_RATIO * compressed - decompressed
        if self._remaining < 0:
            raise PerceptionError(
                f"{self._source} expands past the limit of {MAX_RECORD_BYTES >> 20} MiB plus "
                f"{_MAX_RATIO} times its compressed size. If it is valid, store it uncompressed."
            )

    def read_record(self, read: Callable[[int], bytes], compressed: int) -> bytes:
        """All that `read` decompresses from `compressed` bytes."""
        blocks, size = [], 0
        for block in read_blocks(read):
            blocks.append(block)
            if (size := size + len(block)) > MAX_RECORD_BYTES:
                raise PerceptionError(
                    f"{self._source} has a message or chunk that expands past the limit of "
                    f"{MAX_RECORD_BYTES >> 20} MiB."
                )
        self.add_sizes(compressed, size)
        return b"".join(blocks)


def read_blocks(read: Callable[[int], bytes]) -> Iterator[bytes]:
    return iter(lambda: read(_BLOCK_BYTES), b"")
