"""A thread for what must not run on the event loop."""

import asyncio
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from typing import Any


class Worker:
    """One thread, so a task's code is never run twice at once. It cannot hold up an exit."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._loop = asyncio.get_running_loop()
        threading.Thread(target=copy_context().run, args=[self._serve], daemon=True).start()

    def submit(self, work: Callable[[], Any], then: Callable[[Any], None]) -> None:
        def run() -> None:
            result = work()
            with suppress(RuntimeError):  # The loop has closed meanwhile.
                self._loop.call_soon_threadsafe(then, result)

        self._queue.put(run)

    def close(self) -> None:
        self._queue.put(None)

    def _serve(self) -> None:
        while run := self._queue.get():
            run()
            del run  # It may hold a whole model.
