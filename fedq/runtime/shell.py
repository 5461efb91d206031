"""Drives a node with a real clock, a real broker and a real disk."""

import asyncio
import math
import queue
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from contextvars import copy_context
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import structlog

from fedq.protocol import topics
from fedq.protocol.node import Commit, Effects, Node, Work
from fedq.runtime.allocator import reuse_freed_memory
from fedq.runtime.connection import Connection, Inbox
from fedq.runtime.endpoint import Endpoint
from fedq.runtime.exports import STATUS_EVERY_S, rewrite_log, write_status
from fedq.runtime.store import Store

log = structlog.get_logger()
# The node waits for its commit either way, and for a small one a thread costs more than it frees.
_INLINE_COMMIT_BYTES = 512 << 10
# News goes into status.json at once, while that takes under this share of the time.
_NEWS_SHARE = 0.1
_EPOCH_S = time.time() - time.monotonic()


def now_s() -> float:
    """The time of day, but never set back while the process runs."""
    return _EPOCH_S + time.monotonic()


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


@dataclass(frozen=True)
class Outputs:
    # Gets status.json, and a .jsonl file for each of `logs`.
    folder: Path
    logs: tuple[str, ...]


class Shell:
    def __init__(
        self,
        node: Node,
        store: Store,
        outputs: Outputs,
        endpoint: Endpoint,
        federation: str,
        party: str,
    ) -> None:
        self._node, self._store, self._outputs = node, store, outputs
        self._inbox = Inbox()
        self._writing: asyncio.Future[Exception | None] | None = None
        self._reported_connected, self._next_news_s = False, 0.0
        self._logs: dict[str, BinaryIO] = {}
        echo = topics.echo(federation, party)
        identifier = f"fedq-{federation}-{party}"
        self._connection = Connection(
            endpoint, identifier, node.subscription, echo, node.will, self._inbox
        )

    async def run(self) -> None:
        """Until the node ends. Cancelling is as safe as a crash."""
        reuse_freed_memory()
        outputs = self._outputs
        outputs.folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as files:
            for name in outputs.logs:
                rewrite_log(path := outputs.folder / f"{name}.jsonl", self._store.lines(name))
                self._logs[name] = files.enter_context(path.open("ab"))
            await self._run_connected()

    async def _run_connected(self) -> None:
        self._worker, self._writer = Worker(), Worker()
        helpers = [
            asyncio.create_task(self._connection.keep_up()),
            asyncio.create_task(self._report()),
        ]
        for helper in helpers:
            helper.add_done_callback(lambda _: self._inbox.arrived.set())
        try:
            await self._step_until_end(helpers)
        finally:
            await self.committed()
            await self._connection.say_goodbye()
            for helper in helpers:
                helper.cancel()
            await asyncio.wait(helpers, timeout=1)
            self._worker.close()
            self._writer.close()
            with suppress(OSError):
                self._write_status(running=False)

    async def _step_until_end(self, helpers: list[asyncio.Task[None]]) -> None:
        node, inbox, loop = self._node, self._inbox, asyncio.get_running_loop()
        while True:
            for helper in helpers:
                if helper.done():
                    helper.result()
            wake_s = await self._carry_out(self._step())
            if node.ending:
                return
            wait_s = wake_s - now_s()
            timer = loop.call_later(wait_s, inbox.arrived.set) if wait_s < math.inf else None
            await inbox.arrived.wait()
            if timer:
                timer.cancel()

    def _step(self) -> Effects:
        events = self._inbox.take()
        events.reverse()
        while events:
            self._node.handle(now_s(), events.pop())
        return self._node.poll(now_s())

    async def _carry_out(self, effects: Effects) -> float:
        for note in effects.notes:
            getattr(log, note.level)(note.event, **note.fields)
        if effects.commit:
            await self._commit(effects.commit)
        news = self._node.connected != self._reported_connected
        news |= any(note.level != "debug" for note in effects.notes)
        if news and now_s() >= self._next_news_s:
            self._write_status(running=True)
        self._connection.publish(effects.packets)
        for work in effects.work:
            self._start(work)
        return effects.wake_s

    def _start(self, work: Work) -> None:
        self._worker.submit(work.run, self._inbox.put)

    async def _commit(self, commit: Commit) -> None:
        def write() -> Exception | None:
            try:
                self._store.commit(commit)
                for name, line in commit.lines:
                    if name in self._logs:
                        self._logs[name].write(line)
                        self._logs[name].flush()
            except Exception as error:
                return error
            return None

        if commit.size < _INLINE_COMMIT_BYTES:
            if error := write():
                raise error
            return
        self._writing = asyncio.get_running_loop().create_future()
        self._writer.submit(write, self._writing.set_result)
        if error := await asyncio.shield(self._writing):
            raise error

    async def committed(self) -> None:
        """Wait until no commit is under way, so that what the node holds is durable."""
        while self._writing and not self._writing.done():
            await asyncio.shield(self._writing)

    async def _report(self) -> None:
        while True:
            self._write_status(running=True)
            await asyncio.sleep(STATUS_EVERY_S)

    def _write_status(self, *, running: bool) -> None:
        began_s = self._node.host.now = now_s()
        self._reported_connected = self._node.connected
        write_status(
            self._outputs.folder / "status.json",
            self._node.view(),
            running=running,
            connection_problem=self._connection.problem,
            overflowed=self._inbox.overflowed,
        )
        self._next_news_s = began_s + (now_s() - began_s) / _NEWS_SHARE
