"""The shell's promises to a node, on a real broker and a real store."""

import asyncio
import math
import os
import threading
from contextlib import asynccontextmanager

import numpy as np
import pytest

from fedq.protocol.node import Commit, Ending, Host, Node
from fedq.runtime.endpoint import Endpoint
from fedq.runtime.shell import Outputs, Shell, now_s
from fedq.runtime.store import Store

pytestmark = pytest.mark.usefixtures("tidy")
LARGE = np.zeros(1 << 20, np.uint8)


class Scribe(Node):
    """On connecting it stores a large fact, and then sends it to itself."""

    subscription = "to/scribe"

    def __init__(self, host):
        super().__init__(host)
        self.heard, self.steps, self.due_s, self.error = [], 0, math.inf, None

    def on_connect(self):
        self.host.put("fact", LARGE)
        self.host.publish(self.subscription, [b"stored"])

    def on_packet(self, topic, payload):
        self.heard.append(payload)
        if self.error:
            raise self.error

    def advance(self):
        self.steps += 1
        if self.host.now >= self.due_s:
            self.ending = Ending()
        return self.due_s

    def view(self):
        return {}


class SlowShell(Shell):
    """Its commit lasts until `go`, and then fails with `error` if there is one."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.writing, self.go, self.error = threading.Event(), threading.Event(), None

    def _commit(self, commit):
        self.writing.set()
        self.go.wait(30)
        if self.error:
            raise self.error
        super()._commit(commit)


@asynccontextmanager
async def committing(broker, folder):
    with Store(folder / "state") as store:
        node = Scribe(Host(store, os.urandom, now_s()))
        shell = SlowShell(node, store, Outputs(folder, ()), Endpoint(broker.url), "f", "scribe")
        running = asyncio.create_task(shell.run())
        try:
            await asyncio.to_thread(shell.writing.wait, 30)
            async with asyncio.timeout(10):
                yield node, shell, running
        finally:
            shell.go.set()
            running.cancel()
            await asyncio.wait([running])


async def test_nothing_is_sent_or_stepped_during_a_commit_and_nothing_is_lost(broker, tmp_path):
    async with committing(broker, tmp_path) as (node, shell, running):
        steps = node.steps
        shell._connection.publish([(node.subscription, b"meanwhile")])
        await asyncio.sleep(0.2)
        assert (node.steps, node.heard) == (steps, [])
        node.due_s = now_s() + 0.5
        shell.go.set()
        await running
        assert node.heard == [b"meanwhile", b"stored"]


async def test_cancelling_waits_for_a_commit_and_sends_nothing(broker, tmp_path):
    async with committing(broker, tmp_path) as (node, shell, running):
        running.cancel()
        await asyncio.sleep(0.1)
        assert not running.done()
        shell.go.set()
        await asyncio.wait([running])
        assert running.cancelled() and node.heard == []
        assert node.host.stored.array("fact").size == LARGE.size


async def test_a_commit_that_fails_ends_the_node_and_sends_nothing(broker, tmp_path):
    async with committing(broker, tmp_path) as (node, shell, running):
        shell.error = OSError("no space left")
        shell.go.set()
        with pytest.raises(OSError, match="no space"):
            await running
        assert node.heard == []


@pytest.mark.parametrize("error", [KeyError, StopIteration])
async def test_an_error_in_a_step_ends_the_node(broker, tmp_path, error):
    async with committing(broker, tmp_path) as (node, shell, running):
        node.error = error
        shell.go.set()
        with pytest.raises((KeyError, RuntimeError)):
            await running


async def test_a_deleted_value_leaves_the_disk_once_commits_pause(broker, tmp_path, monkeypatch):
    monkeypatch.setattr("fedq.runtime.shell.SCRUB_AFTER_S", 0)
    secret = os.urandom(32)

    def on_disk():
        return any(secret in path.read_bytes() for path in (tmp_path / "state").iterdir())

    with Store(tmp_path / "state") as store:
        store.commit(Commit({"small": secret, "large": secret * 100_000}, []))
        store.commit(Commit({"small": None, "large": None}, []))
        assert on_disk()
        node = Scribe(Host(store, os.urandom, now_s()))
        outputs = Outputs(tmp_path, (), status_every_s=0.01)
        shell = Shell(node, store, outputs, Endpoint(broker.url), "f", "scribe")
        running = asyncio.create_task(shell.run())
        async with asyncio.timeout(10):
            while on_disk():
                await asyncio.sleep(0.01)
        running.cancel()
        await asyncio.wait([running])


async def test_a_log_that_is_ahead_of_the_state_is_kept(broker, tmp_path):
    (tmp_path / "audit.jsonl").write_text("{}\n")
    with Store(tmp_path / "state") as store:
        node = Scribe(Host(store, os.urandom, now_s()))
        node.due_s = 0
        outputs = Outputs(tmp_path, ("audit",))
        await Shell(node, store, outputs, Endpoint(broker.url), "f", "scribe").run()
    assert sorted(path.read_text() for path in tmp_path.glob("audit*.jsonl")) == ["", "{}\n"]
