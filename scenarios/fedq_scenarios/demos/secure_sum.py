"""`fedq demo secure-sum`: one masked sum on a real broker, seen from every side."""

import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

import numpy as np
from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from fedq.errors import BrokenInvariantError, FedqError
from fedq.job import parse_job
from fedq.protocol import rule, topics
from fedq.protocol.layout import Layout
from fedq.protocol.masks import MaskedSum, MaskedUpload, pairwise_masks
from fedq.protocol.messages import Ticket, UpdateOffer, decode
from fedq.protocol.node import Array
from fedq.provisioning.federation import AGGREGATOR, Federation
from fedq.runtime.endpoint import parse_address
from fedq.runtime.store import Store
from fedq.tasks.model import load
from fedq_scenarios.demos import held
from fedq_scenarios.demos.narration import heading, say, table, waiting
from fedq_scenarios.demos.uploads import Uploads, grid_of, values_of, words_of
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
    packets: list[tuple[str, bytes]]
    uploads: Uploads
    # By site: the packet that held its upload, and its update as it lay on its own disk.
    carriers: dict[str, tuple[str, bytes]]
    updates: dict[str, UpdateRecord]
    # What the aggregator reported while it waited for the late site.
    version_meanwhile: int
    model: float


def run() -> None:
    heading("Three sites average a number, and nobody learns any site's own")
    table(
        ["site", "samples", "secret value"],
        ([s, str(n), f"{v:.2f}"] for s, (n, v) in SITES.items()),
    )
    say(
        f"The sites, the aggregator and the MQTT broker are real processes. Site {LATE} is killed "
        "just before it can upload, and comes back later. Differential privacy is off, so that the "
        "answer is exact."
    )
    with tempfile.TemporaryDirectory() as folder, waiting("running the federation"):
        seen = _watch(Path(folder))
    _tell_of_broker(seen)
    _Sum(seen).tell()


def _watch(folder: Path) -> Sighting:
    paths = {name: folder / f"{name}.txt" for name in SITES}
    for name, path in paths.items():
        path.write_text("{} {}".format(*SITES[name]), encoding="utf-8")
    holds = [paths[name].with_suffix(".hold") for name in PROMPT]
    for hold in holds:
        hold.touch()
    plan = Plan(parse_job(JOB), paths, f"{held.__file__}:{held.HeldConstant.__name__}")
    with LocalFederation(plan, folder / "out") as federation, _listening(federation.url) as packets:
        keys = Federation(federation.workspace.folder(AGGREGATOR))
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
def _listening(url: str) -> Iterator[list[tuple[str, bytes]]]:
    """All that the parties say to each other through the demo's own broker."""
    packets: list[tuple[str, bytes]] = []
    client, subscribed = Client(CallbackAPIVersion.VERSION2), threading.Event()
    client.on_message = lambda _, __, message: packets.append(
        (message.topic, bytes(message.payload))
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


def _tell_of_broker(seen: Sighting) -> None:
    heading("1. The broker sees who sends how much, and when")
    rows = (
        [topic, payload[-14:].hex(), str(len(payload))]
        for _, (topic, payload) in sorted(seen.carriers.items())
    )
    table(["topic of each upload", "its last bytes", "size"], rows, words=2)
    # A packet's first byte is the wire version.
    content = np.frombuffer(b"".join(payload[1:] for _, payload in seen.packets), np.uint8)
    shares = np.unique(content, return_counts=True)[1] / len(content)
    say(
        f"Its {len(seen.packets)} packets were encrypted end to end. Their {len(content):,} bytes "
        f"hold {-shares @ np.log2(shares):.2f} bits of entropy each, where pure noise holds 8."
    )


class _Sum:
    def __init__(self, seen: Sighting) -> None:
        ticket = seen.updates[PROMPT[0]].ticket
        if ticket is None:
            raise BrokenInvariantError("a site uploaded for a ticket that it had not stored")
        self._seen, self._ticket = seen, ticket
        self._offers = [offer.read(UpdateOffer) for offer in ticket.read(Ticket).offers]
        self._shares = dict(zip(SITES, rule.shares(self._offers), strict=True))
        self._grid = grid_of(ticket, Layout.of({"w": np.zeros(1)}))

    def tell(self) -> None:
        self._tell_of_aggregator()
        self._tell_of_masks()
        self._tell_of_lateness()

    def _tell_of_aggregator(self) -> None:
        heading("2. The aggregator decrypts each upload, and finds a random number")
        rows = (
            [name, f"{self._read(name) / self._shares[name]:.4f}", f"{value:.2f}"]
            for name, (_, value) in SITES.items()
        )
        table(["site", "read as its value", "its real value"], rows)

    def _tell_of_masks(self) -> None:
        heading("3. The masks cancel")
        say(
            "Each pair of sites agrees on a secret mask: one adds it, and the other subtracts it. "
            "The demo takes the keys from the sites' own disks, to split up the uploads that "
            "crossed the broker. Sums wrap round at 32 bits."
        )
        pairs = list(combinations(SITES, 2))
        words = {name: self._words(name, pairs) for name in SITES}
        words["sum"] = np.add.reduce(np.stack([*words.values()]), dtype=np.int32)
        header = ["site", "value × share", *(f"mask {a}–{b}" for a, b in pairs), "upload"]
        table(header, ([name, *(f"{w:,}" for w in row)] for name, row in words.items()))
        total = words["sum"][-1]
        say(f"In fixed point, {total:,} is {total * self._grid.units[0]:.6f}: the weighted mean.")

    def _tell_of_lateness(self) -> None:
        heading("4. A late upload does no harm")

        def row(label: str, *sites: str) -> list[str]:
            opens = self._add(*sites).open(len(SITES)) is not None
            return [label, "pass" if opens else "fail", f"{self._read(*sites):.6f}"]

        rows = [
            row(f"{' + '.join(PROMPT)}, while {LATE} is down", *PROMPT),
            row(f"{LATE} alone, when it is back", LATE),
            row(" + ".join(SITES), *SITES),
        ]
        table(["uploads", "check words", "read as"], rows, words=2)
        say(
            f"While {LATE} was down the model stayed at version {self._seen.version_meanwhile}, "
            f"and no site was asked to reveal a mask. So {LATE}'s upload was as well hidden late "
            f"as on time. It completed the sum, and the model is now {self._seen.model:.6f}."
        )

    def _add(self, *sites: str) -> MaskedSum:
        return self._seen.uploads.add(self._ticket, self._grid, *sites)

    def _read(self, *sites: str) -> float:
        return float(values_of(self._add(*sites), self._grid)[0])

    def _words(self, name: str, pairs: list[tuple[str, str]]) -> Array:
        """What is left of a site's upload without its masks, each of those, and the upload."""
        upload = words_of(self._add(name).content, self._grid)
        masks = np.concatenate([self._mask(name, pair) for pair in pairs])
        return np.concatenate([upload - masks.sum(dtype=np.int32), masks, upload])

    def _mask(self, name: str, pair: tuple[str, str]) -> Array:
        """As this site applies it: zero if it is not one of the pair."""
        keys = {offer.site: offer.key for offer in self._offers if offer.site in pair}
        secret, frame = self._seen.updates[name].secret, self._grid.frame
        masks = pairwise_masks(name, secret, keys, self._ticket.id) if name in pair else []
        zeros = [lambda _, words: words.fill(0)] * (len(frame.segments) - 1)
        return words_of(MaskedUpload(frame, zeros, masks).read(0, frame.size), self._grid)
