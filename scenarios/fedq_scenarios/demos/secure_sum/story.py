"""What the broker saw of the sum, what the aggregator did, and why the masks cancel."""

import tempfile
from itertools import combinations
from pathlib import Path

import numpy as np

from fedq.errors import BrokenInvariantError
from fedq.protocol import rule
from fedq.protocol.layout import Layout
from fedq.protocol.masks import MaskedSum, MaskedUpload, pairwise_masks
from fedq.protocol.messages import Ticket, UpdateOffer
from fedq.protocol.node import Array
from fedq_scenarios.demos.narration import heading, say, table, waiting
from fedq_scenarios.demos.secure_sum.watch import LATE, PROMPT, SITES, Sighting, watch
from fedq_scenarios.demos.uploads import grid_of, values_of, words_of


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
        seen = watch(Path(folder))
    _tell_of_broker(seen)
    _Sum(seen).tell()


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
