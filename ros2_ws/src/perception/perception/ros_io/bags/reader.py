"""Streams rosbag2 recordings, complete or truncated, without modifying them."""

import re
import shutil
import sqlite3
import tempfile
import weakref
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cached_property, lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import zstandard
from pydantic import BaseModel

from perception.config.parsing import read_yaml
from perception.errors import InputError, PerceptionError
from perception.ros_io.bags.decompression import ExpansionLimit, read_blocks
from perception.ros_io.bags.mcap_file import FORMAT_ERRORS, McapFile
from perception.ros_io.bags.writer import RIG_FILE
from perception.ros_io.messages import Message, normalize_topic

_STORAGE = re.compile(r"[^.].*\.(mcap|db3)(\.zstd)?")
_METADATA_FILE = "metadata.yaml"
_MAX_LISTED_TOPICS = 60  # in an error message


class TopicInfo(NamedTuple):
    type: str
    message_count: int


class _Contents(BaseModel):
    relative_file_paths: list[str]
    custom_data: Any = None

    def list_names(self) -> list[str]:
        """Before version 4, each path starts with the bag's directory."""
        return list(
            dict.fromkeys(_get_uncompressed_name(Path(x)) for x in self.relative_file_paths)
        )


class _Metadata(BaseModel):
    rosbag2_bagfile_information: _Contents


class Bag:
    """A bag's directory, or a storage file that belongs to no bag's directory."""

    def __init__(self, path: Path) -> None:
        self.path = path = resolve_bag_path(path)
        self.defects: set[str] = (
            set()
        )  # why the recording is partial; complete once it has been read
        self.custom_data: dict[str, object] = {}  # the metadata's `custom_data`
        if not path.exists():
            raise PerceptionError(f"There is no bag at {path}.")
        if path.suffix == ".bag" and path.is_file():
            raise PerceptionError(f"{path} is a ROS 1 bag. Convert it with `rosbags-convert`.")
        self.files = list_storage_files(path)
        if not self.files:
            raise PerceptionError(f"{path} is not a bag: it has no .mcap or .db3 file.")
        if path.is_dir():
            self._apply_metadata()
        # A file that the metadata does not list, such as a recovered copy, has the bag's rig too.
        has_directory = path.is_dir() or (path.parent / _METADATA_FILE).exists()
        rig_file = (path if path.is_dir() else path.parent) / RIG_FILE
        self.rig_file = rig_file if has_directory and rig_file.is_file() else None
        self._mcap_files: dict[Path, McapFile] = {}  # each holds its index

    @cached_property
    def topics(self) -> dict[str, TopicInfo]:
        """Each topic that has messages."""
        counts: Counter[tuple[str, str]] = Counter()
        for file in self.files:
            with self._open_storage(file) as storage:
                storage.count_messages(counts)
        return {
            name: TopicInfo(message_type, count)
            for (name, message_type), count in sorted(counts.items())
            if count
        }

    def list_topics(self, *types: str) -> list[str]:
        return [name for name, topic in self.topics.items() if topic.type in types]

    def describe_contents(self) -> str:
        rows = [
            f"  {name} ({message_type}): {count}"
            for name, (message_type, count) in self.topics.items()
        ]
        if len(rows) > _MAX_LISTED_TOPICS:
            rows[_MAX_LISTED_TOPICS:] = [f"  and {len(rows) - _MAX_LISTED_TOPICS} more topics"]
        total = sum(topic.message_count for topic in self.topics.values())
        partial = f" It is partial: {'; '.join(sorted(self.defects))}." if self.defects else ""
        return "\n".join([f"It holds {total} messages.{partial}", *rows])

    def read_messages(self, topics: Collection[str]) -> Iterator[Message]:
        """Messages in the order in which the recorder received them."""
        for file in self.files:
            limit = ExpansionLimit(file)
            with self._open_storage(file) as storage:
                for message in storage.read_messages(topics):
                    if message.data.startswith(zstandard.FRAME_HEADER):  # CDR starts with a zero
                        read = zstandard.ZstdDecompressor().stream_reader(message.data).read
                        yield message._replace(data=limit.read_record(read, len(message.data)))
                    else:
                        yield message

    def read_first_messages(self, topics: Collection[str], count: int) -> Iterator[Any]:
        """The contents of the first `count` messages that are not damaged."""

        def decode_all() -> Iterator[Any]:
            for message in self.read_messages(topics):
                with suppress(InputError):
                    yield message.decode()

        total = sum(self.topics[topic].message_count for topic in topics if topic in self.topics)
        return islice(decode_all(), min(count, total))

    def _apply_metadata(self) -> None:
        if (contents := _read_metadata(self.path)) is None:
            self.defects.add("metadata.yaml is missing or unreadable")
            return
        if isinstance(contents.custom_data, dict):
            self.custom_data = contents.custom_data
        present = {_get_uncompressed_name(file): file for file in self.files}
        listed = contents.list_names()
        self.defects |= {f"{name} is missing" for name in listed if name not in present}
        self.files = [present[name] for name in listed if name in present]
        if not self.files:
            raise PerceptionError(
                f"{self.path} has none of the files that its metadata.yaml lists. Name a storage "
                f"file itself, such as {next(iter(present.values()))}, or run `ros2 bag reindex`."
            )

    @contextmanager
    def _open_storage(self, file: Path) -> Iterator["McapFile | _SqliteFile"]:
        """A corrupt file ends early, and is reported in `defects`."""
        readable_path, copy = file, None
        if file.suffix == ".zstd" or _get_wal_path(file).exists():
            # Holding this reference keeps the copy from being deleted.
            copy = _TemporaryCopy.get_cached(file, file.stat().st_mtime_ns)
            readable_path = copy.path
        if readable_path.suffix == ".mcap" and readable_path not in self._mcap_files:
            self._mcap_files[readable_path] = McapFile(readable_path, file)
        try:
            yield self._mcap_files.get(readable_path) or _SqliteFile(
                readable_path, is_copy=bool(copy)
            )
        except (*FORMAT_ERRORS, sqlite3.DatabaseError):
            self.defects.add(f"{file.name} is truncated or damaged")


def resolve_bag_path(path: Path) -> Path:
    """The directory of the bag that a file belongs to. Any other path is returned as it is."""
    directory = path.parent if path.parent.name not in ("", "..") else path.parent.resolve()
    if path.name == _METADATA_FILE:
        return directory
    if not (path.is_file() and list_storage_files(path)):
        return path
    if contents := _read_metadata(directory):
        return directory if _get_uncompressed_name(path) in contents.list_names() else path
    is_crashed_bag = (directory / RIG_FILE).is_file() and is_one_recording(
        list_storage_files(directory)
    )
    return directory if is_crashed_bag else path


def is_one_recording(files: list[Path]) -> bool:
    """rosbag2 numbers the files of one recording from 0."""
    stem = files[0].name.rpartition("_")[0]
    are_splits = all(file.name.startswith(f"{stem}_{index}.") for index, file in enumerate(files))
    return len(files) == 1 or are_splits


def _read_metadata(directory: Path) -> _Contents | None:
    try:
        contents = read_yaml(directory / _METADATA_FILE, _Metadata).rosbag2_bagfile_information
    except PerceptionError:
        return None
    return contents if contents.relative_file_paths else None


def _get_uncompressed_name(path: Path) -> str:
    return path.name.removesuffix(".zstd")


def _get_wal_path(database: Path) -> Path:
    return database.with_name(f"{database.name}-wal")


class _TemporaryCopy:
    """A decompressed file, or a copy of a crashed database into which SQLite merges its WAL."""

    def __init__(self, file: Path) -> None:
        directory = tempfile.mkdtemp()
        weakref.finalize(self, shutil.rmtree, directory)
        self.path = Path(directory, file.name.removesuffix(".zstd"))
        try:
            if file.suffix == ".zstd":
                self._decompress_file(file)
            else:
                shutil.copyfile(file, self.path)
                shutil.copyfile(_get_wal_path(file), _get_wal_path(self.path))
        except OSError as error:
            raise PerceptionError(
                f"Cannot unpack {file} into {Path(directory).parent}: {error.strerror}. "
                "TMPDIR selects another directory."
            ) from error

    def _decompress_file(self, file: Path) -> None:
        """A corrupt stream gives a truncated file."""
        limit, offset = ExpansionLimit(file), 0
        with (
            file.open("rb") as source,
            self.path.open("wb") as target,
            suppress(zstandard.ZstdError),
        ):
            reader = zstandard.ZstdDecompressor().stream_reader(source, read_across_frames=True)
            for block in read_blocks(reader.read1):
                limit.add_sizes(source.tell() - offset, len(block))
                offset = source.tell()
                target.write(block)

    @staticmethod
    @lru_cache(maxsize=1)  # finding a bag's topics opens its first file several times
    def get_cached(file: Path, mtime_ns: int) -> "_TemporaryCopy":
        return _TemporaryCopy(file)


def list_storage_files(path: Path) -> list[Path]:
    found = path.iterdir() if path.is_dir() else [path]
    files = {file for file in found if _STORAGE.fullmatch(file.name) and file.is_file()}
    # A crash during compression leaves both copies of a split. The uncompressed one is complete.
    return sorted(
        (file for file in files if file.with_suffix("") not in files), key=make_natural_sort_key
    )


def make_natural_sort_key(path: Path) -> list[str]:
    """Sorts `bag_10` after `bag_9`."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", str(path))]


class _SqliteFile:
    def __init__(self, path: Path, is_copy: bool) -> None:
        self._uri = path.resolve().as_uri() + ("" if is_copy else "?immutable=1")

    def count_messages(self, counts: Counter[tuple[str, str]]) -> None:
        for name, message_type in self._query_rows("name, type", "ORDER BY messages.id"):
            counts[normalize_topic(name), message_type] += 1

    def read_messages(self, topics: Collection[str]) -> Iterator[Message]:
        condition = f"WHERE '/' || ltrim(name, '/') IN ({', '.join('?' * len(topics))})"
        columns, last_ns = "'/' || ltrim(name, '/'), type, data, timestamp", -1
        try:
            for row in self._query_rows(columns, f"{condition} ORDER BY timestamp", *topics):
                last_ns = row[-1]
                yield Message(*row)
        except sqlite3.DatabaseError:  # a truncated file loses its index before its rows
            rest = f"{condition} AND +timestamp > {last_ns} ORDER BY messages.id"
            yield from map(Message._make, self._query_rows(columns, rest, *topics))
            raise

    def _query_rows(self, columns: str, clause: str, *values: str) -> Iterator[Any]:
        with closing(sqlite3.connect(self._uri, uri=True)) as database:
            # Without this, SQLite refuses a file that is shorter than its header says.
            database.execute("PRAGMA writable_schema = ON")
            tables = "messages CROSS JOIN topics ON topics.id = topic_id"
            yield from database.execute(f"SELECT {columns} FROM {tables} {clause}", values)
