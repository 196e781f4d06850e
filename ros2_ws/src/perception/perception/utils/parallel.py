"""A parallel map over this machine's cores or a Ray cluster."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from tqdm import tqdm

from perception.errors import PerceptionError
from perception.utils.allocator import reuse_large_buffers
from perception.utils.signals import block_sigint, set_parent_death_signal

if TYPE_CHECKING:
    from perception.utils.cluster import RayCluster

Job = TypeVar("Job")
Result = TypeVar("Result")

_MAX_WORKERS = 8  # each holds its own engines, at about 1 GB

_cluster: "ContextVar[RayCluster | None]" = ContextVar("cluster", default=None)


def get_core_count() -> int:
    """The number of CPU cores that this process may use."""
    return int(os.environ.get("PERCEPTION_CORES", 0)) or len(os.sched_getaffinity(0))


def reserve_core() -> None:
    """Make engines loaded after this call leave one core for other threads."""
    os.environ["PERCEPTION_CORES"] = str(max(get_core_count() - 1, 1))


@contextmanager
def use_cluster(address: str | None, shared_paths: Sequence[Path] = ()) -> Iterator[None]:
    """Run `parallel_map` on the Ray cluster at `address`, whose nodes must mount `shared_paths`."""
    if address is None:
        yield
        return
    from perception.utils.cluster import RayCluster

    with RayCluster(address, shared_paths) as cluster:
        token = _cluster.set(cluster)
        try:
            yield
        finally:
            _cluster.reset(token)


def parallel_map(
    function: Callable[[Job], Result],
    jobs: Sequence[Job],
    description: str,
    min_jobs_per_worker: int = 3,
) -> list[Result]:
    """Return results in the order of `jobs`, with a progress bar. Jobs must be idempotent.

    Args:
        min_jobs_per_worker: The job count that amortises a worker's start-up time.
    """
    if cluster := _cluster.get():
        return list(tqdm(cluster.map(function, jobs), description, len(jobs), mininterval=1))
    worker_count = min(get_core_count(), _MAX_WORKERS, len(jobs) // min_jobs_per_worker)
    if worker_count <= 1:
        return list(tqdm(map(function, jobs), description, len(jobs), mininterval=1))
    context = multiprocessing.get_context("spawn")  # GL, CUDA and OpenVINO are not fork-safe
    affinities = context.SimpleQueue()
    available = sorted(os.sched_getaffinity(0))
    for worker in range(worker_count):
        affinities.put(available[worker::worker_count] or available)
    pool = ProcessPoolExecutor(worker_count, context, _start_worker, (affinities,))
    try:
        with block_sigint():  # workers inherit the mask, which covers their start-up
            results = pool.map(function, jobs)
        return list(tqdm(results, description, len(jobs), mininterval=1))
    except BrokenExecutor as error:
        raise PerceptionError("A worker process was killed, perhaps for lack of memory.") from error
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(affinities: "multiprocessing.queues.SimpleQueue[list[int]]") -> None:
    # Libraries size their thread pools by the cores that they may use, so workers do not compete.
    os.sched_setaffinity(0, affinities.get())
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C, the parent lets this job finish
    set_parent_death_signal()
    reuse_large_buffers()
