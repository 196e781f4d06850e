"""The result of one `perception doctor` check."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    level: Literal["ok", "warn", "FAIL"]
    text: str  # the result and, unless `level` is "ok", the fix
