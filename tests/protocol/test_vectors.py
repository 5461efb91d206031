"""Fixed vectors of wire version 1. If one of these fails, the change needs a new version."""

import hashlib
import random
from pathlib import Path

import msgspec
import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from fedq.contract import Charge, Profile
from fedq.protocol import messages as m
from fedq.protocol.encoding import Encoder, Grid, Values
from fedq.protocol.identity import Identity, Roster
from fedq.protocol.layout import Layout, Setup
from fedq.protocol.link import Header, Report
from fedq.protocol.masks import Frame, MaskedUpload, pairwise_masks, public_key
from fedq.protocol.sealing import WIRE_VERSION, Sealer

STORED = Path(__file__).with_name(f"vectors-{WIRE_VERSION}.json")
SITE, AGGREGATOR = Identity(b"s" * 32), Identity(b"a" * 32)
SECRETS = {"east": b"e" * 32, "north": b"n" * 32, "south": b"s" * 32}
KEYS = {name: public_key(secret) for name, secret in SECRETS.items()}
WEIGHTS = {"w": np.float32([0.42, -0.55, 3e-4, 0]), "count": np.array(7)}


def upload(bits):
    layout = Layout.of(WEIGHTS)
    grid, flat = Grid(layout, bits, [1.0, 64.0], 3), layout.flatten(WEIGHTS)
    encoder = Encoder(grid, Values(flat, layout.peaks(flat)), 0.3, 0.5, SECRETS["north"])
    masks = pairwise_masks("north", SECRETS["north"], KEYS, b"ticket")
    return bytes(MaskedUpload(grid.frame, encoder.fills, masks).read(0, grid.frame.size))


def vectors():
    roster = Roster(AGGREGATOR.public, {"north": SITE.public})
    common = b"job", "north", (roster.hash,), KEYS["north"], b"subject"
    offer = m.UpdateOffer(*common, 4, 300, 2, 1.5, b"base", b"memory").signed_by(SITE)
    sum_offer = m.SumOffer(*common, 1, 9).signed_by(SITE)
    head = m.Head(3, parcel := m.Parcel.of(b"model"), b"previous", 2.25, (1.0, 64.0))
    ticket = m.Ticket(b"job", roster.hash, (offer,), head).signed_by(AGGREGATOR)
    spending = m.Spending("default", {"0a": (Charge(0.1, 2.0, 30),)}).signed_by(SITE)
    answers = {b"q": m.Answer(sum_offer, parcel, "why", b"m" * 32)}
    status = m.Status(
        b"job",
        2,
        "joined",
        Profile(300, b"d"),
        spending,
        4,
        True,
        offer,
        (ticket.id,),
        answers,
        True,
    )
    brief = m.Brief(
        b"job",
        2,
        m.Terms(b"settings", b"nonce").signed_by(AGGREGATOR),
        True,
        spending,
        4,
        parcel,
        (ticket,),
        (m.Verdict(ticket.id, m.Landing(4, 2.25, 0.5)),),
        m.Order(5, head, True),
        (m.Asked(b"q", "name", parcel, 1, ticket, True),),
        m.End(True, head),
    )
    report = Report(
        msgspec.Raw(m.encode(m.Status())), b"c", b"e", b"p", 8, 7, {"s": 0}, 1 << 20, b""
    )
    header = m.encode(Header(b"session", 1, 9, True, report, "upload/00", 16384))
    return {
        "roster hash": roster.hash,
        "setup": m.encode(Setup(Layout.of(WEIGHTS), b"preparation")),
        "status": m.encode(status),
        "brief": m.encode(brief),
        "packet": Sealer(SITE, AGGREGATOR.public, random.Random(0).randbytes).seal(
            header, b"chunk"
        ),
        **{f"upload at {bits} bits": upload(bits) for bits in (32, 16, 8)},
    }


@pytest.mark.parametrize("name", vectors())
def test_the_bytes_are_those_of_this_wire_version(name):
    assert vectors()[name].hex() == msgspec.json.decode(STORED.read_bytes())[name]


def test_a_mask_is_what_the_protocol_page_says():
    """Worked out with another library's X25519, and none of fedq's code."""
    east, north = (X25519PrivateKey.from_private_bytes(SECRETS[n]) for n in ("east", "north"))
    parts = b"mask", b"ticket", b"east", b"north", KEYS["east"], KEYS["north"]
    framed = b"".join(len(part).to_bytes(8, "little") + part for part in parts)
    key = east.exchange(north.public_key())
    seed = hashlib.blake2b(framed, digest_size=32, key=key, person=b"fedq/1").digest()
    stream = Cipher(algorithms.AES(seed), modes.CTR(bytes(16))).encryptor().update(bytes(64))

    pair = {name: KEYS[name] for name in ("east", "north")}
    masks = pairwise_masks("east", SECRETS["east"], pair, b"ticket")
    zeros = MaskedUpload(Frame((32, 16)), [lambda _, words: words.fill(0)], masks)
    assert bytes(zeros.read(0, 64)) == stream
