import subprocess
import sys

import psutil
import pytest

from fedq.errors import FedqError
from fedq.runtime.endpoint import Endpoint
from fedq_broker.local import LocalBroker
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


def test_dies_with_an_owner_that_is_killed_outright():
    script = (
        "from fedq_broker.local import LocalBroker\n"
        "with LocalBroker() as broker: print(broker.pid, flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as owner:
        broker = psutil.Process(int(owner.stdout.readline()))
        owner.kill()
    _, alive = psutil.wait_procs([broker], timeout=10)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


def test_is_embedded_without_mosquitto(monkeypatch, tmp_path):
    monkeypatch.delenv("FEDQ_BROKER", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert LocalBroker().kind == "embedded"
    monkeypatch.setenv("FEDQ_BROKER", "mosquitto")
    with pytest.raises(FedqError, match="not on the PATH"):
        LocalBroker()
