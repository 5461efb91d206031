"""Drives a node with a real clock, a real broker and a real disk."""

import asyncio
import math
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import structlog

from fedq.protocol import topics
from fedq.protocol.node import Commit, Effects, Event, Finished, Node, Work
from fedq.runtime.allocator import reuse_freed_memory, reuse_freed_models
from fedq.runtime.connection import Connection
from fedq.runtime.endpoint import Endpoint
from fedq.runtime.exports import STATUS_LIFE_S, rewrite_log, set_aside_if_ahead, write_status
from fedq.runtime.inbox import Inbox
from fedq.runtime.store import Store
from fedq.runtime.worker import Worker

log = structlog.get_logger()
_INLINE_COMMIT_BYTES = 512 << 10
# News goes into status.json at once, while that takes under this share of the time.
_NEWS_SHARE = 0.1
# Of quiet. While commits come quickly, reusing the files and the log is far faster.
SCRUB_AFTER_S = 30.0
_EPOCH_S = time.time() - time.monotonic()


def now_s() -> float:
    """The time of day, but never set back while the process runs."""
    return _EPOCH_S + time.monotonic()


@dataclass(frozen=True)
class Outputs:
    # Gets status.json, and a .jsonl file for each of `logs`.
    folder: Path
    logs: tuple[str, ...]
    status_every_s: float = STATUS_LIFE_S / 3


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
        self._loop = asyncio.get_running_loop()
        # An error is its result: `set_exception` refuses a `StopIteration`.
        self._ended: asyncio.Future[Exception | None] = self._loop.create_future()
        # Clear while a large commit is being written. Events wait in the inbox meanwhile.
        self._free, self._inbox = asyncio.Event(), Inbox()
        self._free.set()
        self._timer: asyncio.TimerHandle | None = None
        self._wake_s = self._scrub_s = math.inf
        self._reported_connected, self._next_news_s = False, 0.0
        self._logs: dict[str, BinaryIO] = {}
        echo = topics.echo(federation, party)
        identifier = f"fedq-{federation}-{party}"
        self._connection = Connection(
            endpoint, identifier, node.subscription, echo, node.will, self._step
        )

    async def run(self) -> None:
        """Until the node ends. Cancelling is as safe as a crash."""
        reuse_freed_memory()
        outputs = self._outputs
        outputs.folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as files:
            for name in outputs.logs:
                path = outputs.folder / f"{name}.jsonl"
                with closing(self._store.lines(name)) as lines:
                    set_aside_if_ahead(path, lines)
                rewrite_log(path, self._store.lines(name))
                self._logs[name] = files.enter_context(path.open("ab"))
            await self._run_connected()

    async def committed(self) -> None:
        """Wait until no commit is under way, so that what the node holds is durable."""
        while not self._free.is_set():
            await self._free.wait()

    async def _run_connected(self) -> None:
        self._worker, self._writer = Worker(), Worker()
        helpers: list[asyncio.Future[Any]] = [
            asyncio.create_task(self._connection.keep_up()),
            asyncio.create_task(self._keep_house()),
        ]
        try:
            self._step()
            over, _ = await asyncio.wait([self._ended, *helpers], return_when="FIRST_COMPLETED")
            for future in over:
                if error := future.result():
                    raise error
        finally:
            self._ended.cancel()
            if self._timer:  # It would keep the node's memory until it was due.
                self._timer.cancel()
            await self.committed()
            await self._connection.say_goodbye()
            for helper in helpers:
                helper.cancel()
            await asyncio.wait(helpers, timeout=1)
            self._worker.close()
            self._writer.close()
            with suppress(OSError):
                self._write_status(running=False)

    # Steps run in the event loop's callbacks: waking a task for each would add a turn of the loop.

    def _step(self, events: Iterable[Event] = ()) -> None:
        if self._ended.done():
            return None
        if not self._free.is_set():
            return self._inbox.put(events)
        try:
            for event in events:
                self._node.handle(now_s(), event)
            effects = self._node.poll(now_s())
            for entry in effects.logged:
                getattr(log, entry.level)(entry.event, **entry.fields)
            # The node waits for its commit either way, and a small one is quicker than a thread.
            if effects.commit and effects.commit.size >= _INLINE_COMMIT_BYTES:
                self._free.clear()
                commit = Work(0, "commit", partial(self._commit, effects.commit))
                return self._writer.submit(commit.run, partial(self._on_committed, effects))
            if effects.commit:
                self._commit(effects.commit)
            return self._carry_out(effects)
        except Exception as error:
            return self._ended.set_result(error)

    def _on_committed(self, effects: Effects, finished: Finished) -> None:
        self._free.set()
        if self._ended.done():
            return
        try:
            if finished.result:
                raise finished.result
            self._carry_out(effects)
        except Exception as error:
            self._ended.set_result(error)
        if self._inbox:
            self._step(self._inbox.take())

    def _commit(self, commit: Commit) -> None:
        self._store.commit(commit)
        self._scrub_s = now_s() + SCRUB_AFTER_S
        for name, line in commit.lines:
            if name in self._logs:
                self._logs[name].write(line)
                self._logs[name].flush()

    def _carry_out(self, effects: Effects) -> None:
        """All that had to wait for the commit."""
        news = self._node.connected != self._reported_connected
        news |= any(entry.level != "debug" for entry in effects.logged)
        if news and now_s() >= self._next_news_s:
            self._write_status(running=True)
        if self._node.trains:
            reuse_freed_models()
        self._connection.publish(effects.packets)
        for work in effects.work:
            self._start(work)
        if self._node.ending:
            self._ended.set_result(None)
        elif effects.wake_s < self._wake_s:  # Waking too early does no harm.
            if self._timer:
                self._timer.cancel()
            self._wake_s = effects.wake_s
            self._timer = self._loop.call_later(effects.wake_s - now_s(), self._wake)

    def _start(self, work: Work) -> None:
        self._worker.submit(work.run, lambda finished: self._step([finished]))

    def _wake(self) -> None:
        self._timer, self._wake_s = None, math.inf
        self._step()

    async def _keep_house(self) -> None:
        while True:
            self._write_status(running=True)
            if now_s() >= self._scrub_s and self._free.is_set():
                self._scrub_s = math.inf
                self._store.scrub()
            await asyncio.sleep(self._outputs.status_every_s)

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


# A live scenario gives the services one that is slowed down and crashed to order.
MakeShell = Callable[[Node, Store, Outputs, Endpoint, str, str], Shell]
