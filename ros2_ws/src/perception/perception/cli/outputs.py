"""Which files in `--out` each command may replace."""

import json
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from perception.errors import PerceptionError
from perception.utils.outputs import lock_directory, stage_files


@dataclass(frozen=True)
class OutputFormat:
    """The files that one command writes. An output is recognised by its JSON index file's keys."""

    command: str
    index_name: str
    index_keys: tuple[str, ...]
    patterns: tuple[str, ...] = ()  # globs of the other files
    # Given the index's content and a matching relative path, whether the command wrote that file.
    is_listed: Callable[[dict[str, Any], Path], bool] = lambda index, path: True
    allows_other_files: bool = True

    def find_previous_files(self, directory: Path) -> list[Path]:
        """Return an earlier run's files. Raise if any other file has one of this format's names."""
        patterns = (self.index_name, *self.patterns)
        files = [file for pattern in patterns for file in sorted(directory.glob(pattern))]
        index = _read_json_object(directory / self.index_name)
        is_recognised = all(key in index for key in self.index_keys)
        for file in files:
            relative = file.relative_to(directory)
            is_regular = file.is_file() and file.resolve() == directory.resolve() / relative
            if not (is_recognised and is_regular and self.is_listed(index, relative)):
                raise make_conflict_error(file, self.command)
        if not self.allows_other_files:
            known = set(files)
            if other := next((x for x in _walk_files(directory) if x not in known), None):
                raise make_conflict_error(other, self.command)
        return files


def _define_model_format(command: str, kind: str) -> OutputFormat:
    def is_listed(index: dict[str, Any], path: Path) -> bool:
        from perception.vision.config import BUNDLED_BACKBONE_PATH

        encoder = index["encoder"] if isinstance(index["encoder"], dict) else {}
        has_own_backbone = encoder.get("backbone") == BUNDLED_BACKBONE_PATH
        return index.get("kind", "policy") == kind and (has_own_backbone or len(path.parts) == 1)

    backbone = ("backbone/config.json", "backbone/model.safetensors")
    patterns = ("weights.safetensors", "training.json", *backbone)
    return OutputFormat(command, "model.json", ("encoder", "memory"), patterns, is_listed)


def _is_listed_evaluation_file(index: dict[str, Any], path: Path) -> bool:
    videos = index.get("videos")  # absent from the summaries of version 0.1.0
    return path.suffix == ".json" or (isinstance(videos, list) and str(path) in videos)


_ARRAYS = ("actions.npz", "states.npz", "tokens.npz", "replay.rrd")

MODELS = {
    "policy": _define_model_format("train policy", "policy"),
    "planner": _define_model_format("train planner", "planner"),
    "trunk": _define_model_format("pretrain hop", "trunk"),
}
ENCODER = OutputFormat(
    "pretrain tobo",
    "config.json",
    ("model_type", "is_whole"),
    ("model.safetensors", "preprocessor_config.json", "reconstructions.png", "training.json"),
)
REPLAY = OutputFormat(
    "replay",
    "summary.json",
    ("frames", "partial", "bags"),
    ("report.html", *_ARRAYS, *(f"[0-9][0-9][0-9]*_*/{name}" for name in _ARRAYS)),
    allows_other_files=False,
)
TRACK = OutputFormat(
    "track",
    "summary.json",
    ("frames", "encoder"),
    ("overlay.mp4", "points.csv", f"masks/{'[0-9]' * 6}.png"),
)
EVALUATION = OutputFormat(
    "eval",
    "summary.json",
    ("episodes", "successes", "failed_seeds"),
    ("failure_[0-9]*.mp4",),
    _is_listed_evaluation_file,
)
DEMO = OutputFormat("demo", "summary.json", ("episodes", "latency_p50_p99_ms"), ("demo.mp4",))


def make_conflict_error(path: Path, command: str) -> PerceptionError:
    return PerceptionError(
        f"{path} is not from an earlier `perception {command}`. Move it, or choose another --out."
    )


@contextmanager
def lock_output(arguments: Namespace, may_contain_inputs: bool = False) -> Iterator[None]:
    """Lock `--out` for this command, after checking that it is no input's location."""
    directory: Path = arguments.out
    if directory.exists() and not directory.is_dir():
        raise PerceptionError(f"--out {directory} is not a directory. Choose another --out.")
    if (directory / "metadata.yaml").exists():
        raise PerceptionError(f"--out {directory} is a bag. Choose another --out.")
    for path in () if may_contain_inputs else _get_input_paths(arguments):
        if path.exists() and path.resolve().is_relative_to(directory.resolve()):
            raise PerceptionError(
                f"--out {directory} is or contains the input {path}. Choose another --out."
            )
    with lock_directory(directory):
        yield


@contextmanager
def open_output(arguments: Namespace, output_format: OutputFormat | None) -> Iterator[Path]:
    """Yield the directory to write to. On success, its files replace the earlier run's in `--out`.

    Args:
        output_format: None if the command replaces nothing, and so needs an empty `--out`.
    """
    directory: Path = arguments.out
    with lock_output(arguments):
        previous_files = output_format.find_previous_files(directory) if output_format else []
        may_replace = output_format and getattr(arguments, "overwrite", True)
        if not may_replace and any(_walk_files(directory)):
            hint = ", or add --overwrite" if output_format else ""
            raise PerceptionError(f"{directory} is not empty. Choose another --out{hint}.")
        index_name = output_format.index_name if output_format else None
        with stage_files(directory, previous_files, index_name) as staging:
            yield staging


def _get_input_paths(arguments: Namespace) -> list[Path]:
    values = [value for name, value in vars(arguments).items() if name != "out"]
    items = [item for value in values for item in (value if isinstance(value, list) else [value])]
    if backbone := getattr(arguments, "backbone", None):  # a directory or a Hugging Face name
        items.append(Path(backbone).expanduser())
    return [item for item in items if isinstance(item, Path)]


def _walk_files(directory: Path) -> Iterator[Path]:
    """Yield files and symbolic links. Hidden entries are neither replaced nor a conflict."""
    for entry in sorted(directory.iterdir()):
        if entry.name.startswith(".") or entry.name == "lost+found":
            continue
        if entry.is_dir() and not entry.is_symlink():
            yield from _walk_files(entry)
        else:
            yield entry


def _read_json_object(path: Path) -> dict[str, Any]:
    """Return an empty dictionary unless `path` is a file with a JSON object."""
    try:
        content = json.loads(path.read_bytes()) if path.is_file() else None
    except (ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}
