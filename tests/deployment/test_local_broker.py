import asyncio
import os
import signal
import subprocess
import sys

import psutil
import pytest

from fedq.runtime.endpoint import PACKET_OVERHEAD_BYTES, Endpoint
from fedq_broker.tether import Tether
from support.broker import each_broker  # noqa: F401


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the tether needs its shell")
def test_it_dies_with_its_owner_even_if_the_tethers_shell_was_killed_first():
    script = (
        "from fedq_broker.local import LocalBroker\n"
        "with LocalBroker() as broker: print(broker.pid, flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as owner:
        broker = psutil.Process(int(owner.stdout.readline()))
        os.kill(os.getpgid(broker.pid), signal.SIGKILL)
        owner.kill()
    _, left = psutil.wait_procs([broker], timeout=3)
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
