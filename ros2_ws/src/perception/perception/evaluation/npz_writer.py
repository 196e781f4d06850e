"""An .npz file written row by row, in memory that is independent of the row count."""

import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Self

import numpy as np
from numpy.typing import ArrayLike

from perception.geometry import Array
from perception.utils.files import write_atomically


class StreamingNpzWriter:
    def __init__(self, path: Path) -> None:
        self._path = path
        # With a sample row for dtype and shape.
        self._columns: dict[str, tuple[IO[bytes], Array]] = {}
        self._row_count = 0

    def append_row(self, **row: ArrayLike) -> None:
        for name, value in row.items():
            array = np.asarray(value)
            if name not in self._columns:
                # Use the output directory, because the temporary directory may be a tmpfs.
                self._columns[name] = tempfile.TemporaryFile(dir=self._path.parent), array  # noqa: SIM115
            self._columns[name][0].write(array.tobytes())
        self._row_count += 1

    def read_blocks(self, block_size: int = 256) -> Iterator[dict[str, Array]]:
        for file, _ in self._columns.values():
            file.seek(0)
        for _ in range(0, self._row_count, block_size):
            yield {
                name: np.frombuffer(file.read(block_size * row.nbytes), row.dtype).reshape(
                    -1, *row.shape
                )
                for name, (file, row) in self._columns.items()
            }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *details: object) -> None:
        if error is None and self._row_count:
            with (
                write_atomically(self._path) as temporary_path,
                zipfile.ZipFile(temporary_path, "w") as archive,
            ):
                for name, (file, row) in self._columns.items():
                    shape = (self._row_count, *row.shape)
                    header = {"descr": row.dtype.str, "fortran_order": False, "shape": shape}
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.lib.format.write_array_header_1_0(member, header)
                        file.seek(0)
                        shutil.copyfileobj(file, member)
        for file, _ in self._columns.values():
            file.close()
