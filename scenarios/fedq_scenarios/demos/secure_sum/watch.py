"""Running the sum on real processes, and keeping all that could be seen of it."""

import shutil
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from fedq.contract import decode
from fedq.errors import BrokenInvariantError, FedqError
from fedq.job import parse_job
from fedq.protocol import topics
from fedq.protocol.node import Packet
from fedq.provisioning.federation import AGGREGATOR, FederationFolder
from fedq.runtime.endpoint import parse_address
from fedq.runtime.store import Store
from fedq.tasks.model import load
from fedq_scenarios.demos.secure_sum import trainer
from fedq_scenarios.demos.uploads import Uploads
from fedq_scenarios.local.federation import LocalFederation
from fedq_scenarios.local.workspace import Plan
from fedq_sites.core.updates import UpdateRecord

# Each site's sample count and value.
SITES = {"a": (500, 0.42), "b": (300, 0.55), "c": (200, 0.30)}
*PROMPT, LATE = SITES
JOB = {
    "task": {"kind": "custom"},
    "training": {"updates": 1},
    "privacy": {"dp": False},
    "groups": {"mode": "pods"},
}
_TOPICS = [(topics.uplink("+", "+"), 0), (topics.downlink("+", "+"), 0)]
_LATE_S, _PATIENCE_S = 1.5, 120.0


@dataclass(frozen=True)
class Sighting:
    packets: list[Packet]
    uploads: Uploads
    # By site: the packet that held its upload, and its update as it lay on its own disk.
    carriers: dict[str, Packet]
    updates: dict[str, UpdateRecord]
    # What the aggregator reported while it waited for the late site.
    version_meanwhile: int
    model: float


def watch(folder: Path) -> Sighting:
    paths = {name: folder / f"{name}.txt" for name in SITES}
    for name, path in paths.items():
        path.write_text("{} {}".format(*SITES[name]), encoding="utf-8")
    holds = [paths[name].with_suffix(".hold") for name in PROMPT]
    for hold in holds:
        hold.touch()
    plan = Plan(parse_job(JOB), paths, f"{trainer.__file__}:{trainer.HeldConstant.__name__}")
    with LocalFederation(plan, folder / "out") as federation, _listening(federation.url) as packets:
        keys = FederationFolder(federation.workspace.folder(AGGREGATOR))
        uploads, carriers = Uploads(keys.identity, keys.membership().rosters[-1]), {}

        def uploaded(*sites: str) -> bool:
            carriers.update({topics.party_of(p[0]): p for p in packets[:] if uploads.hear(*p)})
            return carriers.keys() >= set(sites)

        federation.start()
        _wait(federation, lambda: _activity(federation, LATE) == "ready")
        federation.kill(LATE)
        for hold in holds:
            hold.unlink()
        _wait(federation, lambda: uploaded(*PROMPT))
        time.sleep(_LATE_S)
        updates = {name: _stored_update(federation.workspace.folder(name)) for name in SITES}
        version = (federation.status() or {})["version"]
        federation.start(LATE)
        _wait(federation, lambda: uploaded(LATE))
        federation.wait()
    model = float(load(folder / "out").weights["w"][0])
    return Sighting(packets, uploads, carriers, updates, version, model)


@contextmanager
def _listening(url: str) -> Iterator[list[Packet]]:
    """All that the parties say to each other through the demo's own broker."""
    packets: list[Packet] = []
    client, subscribed = Client(CallbackAPIVersion.VERSION2), threading.Event()
    client.on_message = lambda _, __, message: packets.append(
        (message.topic, bytearray(message.payload))
    )
    client.on_connect = lambda *_: client.subscribe(_TOPICS)  # type: ignore[assignment]
    client.on_subscribe = lambda *_: subscribed.set()
    address = parse_address(url)
    client.connect(address.host, address.port)
    client.loop_start()
    try:
        if not subscribed.wait(_PATIENCE_S):
            raise FedqError("The demo's broker did not answer.")
        yield packets
    finally:
        client.disconnect()
        client.loop_stop()


def _wait(federation: LocalFederation, reached: Callable[[], bool]) -> None:
    deadline_s = time.monotonic() + _PATIENCE_S
    while not reached():
        federation.poll(0.05)
        if time.monotonic() > deadline_s:
            raise FedqError("The demo's sites stalled.", "Run it with FEDQ_LOG=debug to see why.")


def _activity(federation: LocalFederation, site: str) -> str | None:
    status = federation.status()
    return status["sites"][site]["activity"] if status else None


def _stored_update(site: Path) -> UpdateRecord:
    """From a copy, since a running site holds its state locked."""
    with Store(shutil.copytree(site / "state", site / "copy")) as store:
        raw = store.record(min(key for key in store.keys("job/") if "/update/" in key))
    if raw is None:
        raise BrokenInvariantError("a site has not stored the update that it offered")
    return decode(raw, UpdateRecord)
