"""A Ray cluster as a worker pool. Jobs and results are serialised; files use shared storage."""

import hashlib
import logging
import os
import socket
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self, TypeVar

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from perception.errors import PerceptionError
from perception.utils.allocator import reuse_large_buffers

Job = TypeVar("Job")
Result = TypeVar("Result")

_MAX_RETRIES = 3  # of a job whose worker has died
# Ray reserves one CPU per worker, but does not limit its thread count.
_SINGLE_CORE_ENVIRONMENT = {
    "PERCEPTION_CORES": "1",
    "LP_NUM_THREADS": "0",
    "OPENCV_FOR_THREADS_NUM": "1",
}


class RayCluster:
    def __init__(self, address: str, shared_paths: Sequence[Path]) -> None:
        self._address, self._shared_paths = address, shared_paths

    def __enter__(self) -> Self:
        host, _, port = self._address.removeprefix("ray://").rpartition(":")
        try:
            if self._address != "auto":  # ray.init would retry for minutes
                socket.create_connection((host, int(port)), 3).close()
            options = {
                "logging_level": logging.ERROR,
                "runtime_env": {"env_vars": _SINGLE_CORE_ENVIRONMENT},
            }
            ray.init(self._address, **options)  # type: ignore[arg-type]
        except (OSError, OverflowError, RayError, RuntimeError, ValueError) as error:
            raise PerceptionError(
                f"Cannot join a Ray cluster at {self._address}: {error}. "
                "Give the HOST:PORT that `ray start --head` printed, or auto."
            ) from error
        with ExitStack() as on_failure:
            on_failure.callback(ray.shutdown)
            self._check_nodes()
            on_failure.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        ray.shutdown()

    def map(self, function: Callable[[Job], Result], jobs: Sequence[Job]) -> Iterator[Result]:
        """Ray retries a job whose worker died, and returns exactly one result for it."""
        task: Any = ray.remote(max_retries=_MAX_RETRIES)(_run_job)
        function_reference = ray.put(function)
        return map(_get_result, [task.remote(function_reference, job) for job in jobs])

    def _check_nodes(self) -> None:
        """Require the same source code and shared paths on every node, for identical results."""
        nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        if not nodes:
            raise PerceptionError(
                f"The Ray cluster at {self._address} has no node with a CPU resource."
            )
        with ExitStack() as marker_files:
            paths = [_create_marker(path, marker_files) for path in self._shared_paths]
            inspect_task = ray.remote(num_cpus=0)(_inspect_node)
            strategies = (
                NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes
            )
            references = [
                inspect_task.options(scheduling_strategy=strategy).remote(paths)
                for strategy in strategies
            ]
            for node, (source_digest, is_visible) in zip(
                nodes, map(_get_result, references), strict=True
            ):
                name = f"The Ray node {node['NodeManagerAddress']}"
                if source_digest != _inspect_node([])[0]:
                    raise PerceptionError(f"{name} has another version of perception.")
                if not all(is_visible):
                    raise PerceptionError(
                        f"{name} does not see {self._shared_paths[is_visible.index(False)]}. "
                        "Put it on storage that all nodes mount at the same path."
                    )


def _create_marker(path: Path, marker_files: ExitStack) -> Path:
    """Create a marker file in the nearest existing directory.

    A node may have a local directory with the same path, but that one lacks the marker.
    """
    existing = next(x for x in (path, *path.parents) if x.exists())
    if (
        existing.is_file()
        or not os.access(existing, os.W_OK)
        or (existing / "metadata.yaml").exists()
    ):
        return existing  # bags are never modified
    return Path(
        marker_files.enter_context(tempfile.NamedTemporaryFile(dir=existing, prefix=".")).name
    )


def _inspect_node(paths: list[Path]) -> tuple[str, list[bool]]:
    source = b"".join(map(Path.read_bytes, sorted(Path(__file__).parents[1].rglob("*.py"))))
    return hashlib.sha256(source).hexdigest(), [path.exists() for path in paths]


def _run_job(function: Callable[[Job], Result], job: Job) -> Result:
    reuse_large_buffers()
    return function(job)


def _get_result(reference: Any) -> Any:
    try:
        return ray.get(reference)
    except RayTaskError as error:
        if isinstance(error.cause, PerceptionError | OSError | ModuleNotFoundError):
            raise error.cause from None
        raise PerceptionError(f"A job failed on the Ray cluster:\n{error}") from error
    except RayError as error:
        raise PerceptionError(f"The Ray cluster could not complete a job: {error}") from error
