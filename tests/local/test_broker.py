import asyncio
import os
import signal
import subprocess
import sys

import psutil
import pytest

from fedq.errors import FedqError
from fedq.runtime.endpoint import PACKET_OVERHEAD_BYTES, Endpoint
from fedq_broker.local import LocalBroker
from fedq_broker.tether import Tether
from support.broker import each_broker  # noqa: F401


async def round_trip(url):
    async with Endpoint(url).client("probe") as client:
        await client.subscribe("a")
        await client.publish("a", bytes(600_000))
        return len((await anext(client.messages)).payload)


async def test_listens_on_loopback_and_restarts_on_its_port(each_broker):  # noqa: F811
    first = each_broker.pid
    listening = [c.laddr for c in psutil.Process(first).net_connections() if c.status == "LISTEN"]
    assert listening == [("127.0.0.1", each_broker.port)]
    assert await round_trip(each_broker.url) == 600_000
    each_broker.kill()
    assert not psutil.pid_exists(first)
    each_broker.start()
    assert await round_trip(each_broker.url) == 600_000


@pytest.mark.parametrize("shell_first", [False, True] if sys.platform == "linux" else [False])
def test_dies_with_an_owner_that_is_killed_outright(shell_first):
    script = (
        "from fedq_broker.local import LocalBroker\n"
        "with LocalBroker() as broker: print(broker.pid, flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as owner:
        broker = psutil.Process(int(owner.stdout.readline()))
        if shell_first:  # The tether's.
            os.kill(os.getpgid(broker.pid), signal.SIGKILL)
        owner.kill()
    _, left = psutil.wait_procs([broker], timeout=10)
    survivors = [each for each in left if each.status() != psutil.STATUS_ZOMBIE]
    for each in survivors:
        each.kill()
    assert not survivors


def test_a_command_that_cannot_start_leaves_nothing_behind():
    us = psutil.Process()
    before = us.children(), us.num_fds()
    with pytest.raises(FileNotFoundError):
        Tether(["/nonexistent"])
    assert (us.children(), us.num_fds()) == before


async def test_it_carries_the_largest_chunk(each_broker):  # noqa: F811
    payload = bytes((2 << 20) + PACKET_OVERHEAD_BYTES)
    async with Endpoint(each_broker.url).client("test") as client, asyncio.timeout(20):
        await client.subscribe("a")
        await client.publish("a", payload)
        assert (await anext(client.messages)).payload == payload


def test_is_embedded_without_mosquitto(monkeypatch, tmp_path):
    monkeypatch.delenv("FEDQ_BROKER", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert LocalBroker().kind == "embedded"
    monkeypatch.setenv("FEDQ_BROKER", "mosquitto")
    with pytest.raises(FedqError, match="not on the PATH"):
        LocalBroker()
