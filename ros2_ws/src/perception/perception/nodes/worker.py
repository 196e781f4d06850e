"""The thread that runs the stages, so that the executor keeps receiving sensor messages."""

import os
import threading
from collections.abc import Callable
from typing import Any


class WorkerThread:
    """Keeps only the newest item: a late frame is worth less than the next one."""

    def __init__(
        self,
        process_item: Callable[[Any], None],
        warm_up: Callable[[], None] = lambda: None,
        is_needed: Callable[[Any], bool] = lambda item: False,
    ) -> None:
        """Returns once `warm_up` has run, in the thread whose pools and caches it is to fill.

        An item that `is_needed` is never skipped: the next `put` blocks instead.
        """
        self._process_item, self._warm_up, self._is_needed = process_item, warm_up, is_needed
        self._warmed_up = threading.Event()
        self._condition = threading.Condition()
        self._item: Any = None
        self._is_closed = False
        self.failure: Exception | None = None
        self.skipped_count = 0
        self._thread = threading.Thread(target=self._run, name="stages", daemon=True)
        self._thread.start()
        self._warmed_up.wait()

    def put(self, item: Any) -> None:
        with self._condition:
            self._condition.wait_for(
                lambda: self._is_closed or self._item is None or not self._is_needed(self._item)
            )
            self.skipped_count += self._item is not None
            self._item = item
            self._condition.notify_all()

    def raise_if_failed(self) -> None:
        """Raises, in the caller's thread, the exception that stopped the worker."""
        if self.failure:
            raise self.failure

    def close(self) -> None:
        self._request_stop()
        self._thread.join()

    def _request_stop(self) -> None:
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()

    def _run(self) -> None:
        try:
            self._warm_up()
            self._warmed_up.set()
            while (item := self._take_item()) is not None:
                self._process_item(item)
        except Exception as error:
            self.failure = error
            self._request_stop()
            self._warmed_up.set()

    def _take_item(self) -> Any:
        with self._condition:
            self._condition.wait_for(lambda: self._is_closed or self._item is not None)
            item, self._item = self._item, None
            self._condition.notify_all()
        return None if self._is_closed else item


def lower_thread_priority() -> None:
    os.nice(10)  # on Linux, this affects only the calling thread
