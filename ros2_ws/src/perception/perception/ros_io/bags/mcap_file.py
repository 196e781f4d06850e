"""Reading one MCAP file in log-time order, with or without its optional summary records.

The `mcap` package's readers need those records, and decompress chunks without a size limit.
"""

import heapq
import struct
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from io import BytesIO
from itertools import count
from pathlib import Path
from typing import BinaryIO, NamedTuple

import lz4.frame  # type: ignore[import-untyped]
import zstandard
from mcap import records
from mcap.exceptions import McapError
from mcap.reader import SeekingReader
from mcap.stream_reader import StreamReader, breakup_chunk
from rosbags.serde import SerdeError

from perception.errors import PerceptionError
from perception.ros_io.bags.decompression import ExpansionLimit
from perception.ros_io.messages import TF, TYPES, Message, normalize_topic

# lz4 raises RuntimeError and EOFError.
FORMAT_ERRORS = (
    McapError,
    zstandard.ZstdError,
    struct.error,
    ValueError,
    RuntimeError,
    EOFError,
    KeyError,
)

_MAX_BLOCK_BYTES = 1 << 20  # of messages outside chunks


class _Channel(NamedTuple):
    topic: str
    type: str
    is_ros1: bool


@dataclass
class _Block:
    """A chunk, or consecutive messages outside chunks."""

    start_ns: int
    offset: int
    end_offset: int
    channel_ids: set[int]  # empty if unknown


class McapFile:
    """Both methods raise one of FORMAT_ERRORS for a damaged file, after giving what is intact."""

    def __init__(self, path: Path, source: Path) -> None:
        """`source` is the name for messages, if `path` is a temporary copy."""
        self._path, self._source = path, source
        self._channels: dict[int, _Channel] = {}
        self._counts: Counter[int] = Counter()
        self._blocks: list[_Block] = []
        self._error: Exception | None = None
        with path.open("rb") as file:
            if not self._load_summary(file):
                try:
                    self._build_index(file)
                except FORMAT_ERRORS as error:
                    self._error = error
        self._blocks.sort(key=lambda block: (block.start_ns, block.offset))

    def count_messages(self, counts: Counter[tuple[str, str]]) -> None:
        for channel_id, message_count in self._counts.items():
            channel = self._channels[channel_id]
            counts[channel.topic, channel.type] += message_count
        if self._error:
            raise self._error

    def read_messages(self, topics: Collection[str]) -> Iterator[Message]:
        selected = {key for key, channel in self._channels.items() if channel.topic in topics}
        pending: list[tuple[int, int, int, records.Message]] = []  # blocks may overlap in time
        limit, sequence = ExpansionLimit(self._source), count()
        with self._path.open("rb") as file:
            for block in self._blocks:
                if block.channel_ids and selected.isdisjoint(block.channel_ids):
                    continue
                while pending and pending[0][0] < block.start_ns:
                    yield self._convert_message(heapq.heappop(pending)[-1])
                for record in self._read_block(file, block, limit):
                    if isinstance(record, records.Message) and record.channel_id in selected:
                        order = record.log_time, block.offset, next(sequence)
                        heapq.heappush(pending, (*order, record))
        while pending:
            yield self._convert_message(heapq.heappop(pending)[-1])
        if self._error:
            raise self._error

    def _load_summary(self, file: BinaryIO) -> bool:
        """Returns False if the summary is absent, or lacks a record that reading needs."""
        try:
            summary = SeekingReader(file, record_size_limit=self._get_size()).get_summary()
            if not (summary and summary.statistics and summary.chunk_indexes):
                return False
            counts = Counter(summary.statistics.channel_message_counts)
            channels = {
                key: _describe_channel(summary.channels[key], summary.schemas) for key in +counts
            }
        except (*FORMAT_ERRORS, OSError):
            return False
        if not channels:
            return False
        self._channels, self._counts = channels, +counts
        limit = ExpansionLimit(self._source)
        for chunk in summary.chunk_indexes:
            limit.add_sizes(chunk.compressed_size, chunk.uncompressed_size)
            offset = chunk.chunk_start_offset
            end_offset, channel_ids = offset + chunk.chunk_length, set(chunk.message_index_offsets)
            self._blocks.append(_Block(chunk.message_start_time, offset, end_offset, channel_ids))
        return True

    def _build_index(self, file: BinaryIO) -> None:
        schemas: dict[int, records.Schema] = {}
        limit, offset, block = ExpansionLimit(self._source), 0, None
        file.seek(0)
        reader = StreamReader(file, emit_chunks=True, record_size_limit=self._get_size())
        for outer in reader.records:
            if block and (
                offset - block.offset > _MAX_BLOCK_BYTES or isinstance(outer, records.Chunk)
            ):
                block = None
            for record in self._expand_record(outer, limit):
                if isinstance(record, records.Schema):
                    schemas[record.id] = record
                elif isinstance(record, records.Channel):
                    self._channels[record.id] = _describe_channel(record, schemas)
                elif isinstance(record, records.Message) and record.channel_id in self._channels:
                    if block is None:
                        self._blocks.append(block := _Block(record.log_time, offset, 0, set()))
                    block.start_ns = min(block.start_ns, record.log_time)
                    block.end_offset = file.tell()
                    block.channel_ids.add(record.channel_id)
                    self._counts[record.channel_id] += 1
            offset = file.tell()

    def _read_block(
        self, file: BinaryIO, block: _Block, limit: ExpansionLimit
    ) -> Iterator[records.McapRecord]:
        file.seek(block.offset)
        reader = StreamReader(
            file, skip_magic=True, emit_chunks=True, record_size_limit=self._get_size()
        )
        for record in reader.records:
            yield from self._expand_record(record, limit)
            if file.tell() >= block.end_offset:
                return

    def _expand_record(
        self, record: records.McapRecord, limit: ExpansionLimit
    ) -> list[records.McapRecord]:
        if not isinstance(record, records.Chunk):
            return [record]
        if record.compression == "zstd":
            read = zstandard.ZstdDecompressor().stream_reader(record.data).read
        elif record.compression == "lz4":
            read = lz4.frame.open(BytesIO(record.data)).read
        elif record.compression:
            raise PerceptionError(
                f"{self._source} has chunks compressed with {record.compression[:20]!r}. "
                "Only zstd and lz4 are read."
            )
        else:
            return breakup_chunk(record)
        data = limit.read_record(read, len(record.data))
        return breakup_chunk(replace(record, compression="", data=data))

    def _convert_message(self, record: records.Message) -> Message:
        channel, data = self._channels[record.channel_id], record.data
        if channel.is_ros1:
            try:
                data = bytes(TYPES.ros1_to_cdr(data, channel.type))
            except SerdeError:
                data = b""  # Message.decode reports it as damaged
        return Message(channel.topic, channel.type, data, record.log_time)

    def _get_size(self) -> int:
        return self._path.stat().st_size


def _describe_channel(channel: records.Channel, schemas: dict[int, records.Schema]) -> _Channel:
    name = schemas[channel.schema_id].name if channel.schema_id else ""
    encoding = channel.message_encoding
    if name.count("/") == 1:
        name = TF if name == "tf/tfMessage" else name.replace("/", "/msg/")
    is_ros1 = encoding == "ros1" and name in TYPES.types
    is_readable = is_ros1 or encoding in ("cdr", "")
    type_name = name if is_readable else f"{name}, in the unsupported encoding {encoding}"
    return _Channel(normalize_topic(channel.topic), type_name, is_ros1)
