import threading
import time

import pytest

from perception.nodes.worker import WorkerThread


def test_worker_drops_only_optional_items_when_slow():
    processed, finished = [], threading.Event()

    def process_item(item):
        time.sleep(0.005)
        processed.append(item)
        if item == 50:
            finished.set()

    worker = WorkerThread(process_item, is_needed=lambda item: item % 10 == 0)
    for item in range(51):
        worker.put(item)
    assert finished.wait(10)
    worker.close()
    assert set(range(0, 51, 10)) <= set(processed)
    assert worker.skipped_count == 51 - len(processed) > 0


def test_worker_reraises_exception_without_blocking_producer():
    worker = WorkerThread(lambda item: 1 / item, is_needed=lambda item: True)
    for _ in range(3):
        worker.put(0)
    with pytest.raises(ZeroDivisionError):
        worker.raise_if_failed()
    worker.close()
