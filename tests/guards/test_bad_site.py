"""One site with valid keys sends bad input. The other three must still finish the job."""

import tempfile
from functools import cache
from itertools import count
from pathlib import Path

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import asdict, replace

from fedq.contract import Charge, Profile
from fedq.protocol.link import Header, Report
from fedq.protocol.masks import public_key
from fedq.protocol.messages import (
    Answer,
    Parcel,
    Signed,
    Spending,
    Status,
    SumOffer,
    UpdateOffer,
    encode,
)
from fedq_aggregator.results import Results
from fedq_scenarios.scenario import AGGREGATOR
from guards.liar import grid_of
from guards.rogue import lies_in, restating, rogue, twisted
from guards.toy import SIZE
from guards.world import World, identity, job_of

BAD = identity("d")
TIMING = {"wait_s": 5, "expire_s": 120}


def beside(folder, bad_site, **job):
    return World(folder, job_of(**{"timing": TIMING} | job), kinds={"d": bad_site})


def stored_bytes(world):
    store = world.parties[AGGREGATOR].store
    lines = (line for log in store.logs.values() for line in log)
    return sum(memoryview(value).nbytes for value in (*store.facts.values(), *lines))


def assert_finishes(world, seconds=2000):
    assert (ending := world.run_to_end(seconds)), "the job hangs"
    assert ending.error is None
    assert world.aggregator.view()["version"] >= 2


def assert_survives(alter, first, packets, **job):
    """The site alters that many packets, and then dies."""
    sent = count()

    def alter_some(node, header, chunk):
        number = next(sent) - first
        if number < packets:
            return alter(header, chunk) if number >= 0 else (header, chunk)
        return None

    with tempfile.TemporaryDirectory() as folder:
        world = beside(Path(folder), rogue(alter_some), **job)
        assert world.run_to_end(2000), "the job hangs"
        assert Results.of(world.aggregator).summary and world.aggregator.view()
        assert stored_bytes(world) < 200_000
        assert all(world[name].participation.seat.error is None for name in "abc")
        world.restart(AGGREGATOR)


JOBS = st.sampled_from([{}, {"dp": True}, {"bits": 8}])


@settings(max_examples=40)
@given(
    lies_in(Status, Answer, UpdateOffer, SumOffer, Profile, Parcel, Spending, Charge, Signed),
    st.integers(0, 20),
    st.sampled_from([30, 1, 4]),
    JOBS,
)
def test_hostile_fields_in_a_status(lie, first, packets, job):
    assert_survives(lambda header, chunk: (twisted(header, lie, BAD), chunk), first, packets, **job)


@settings(max_examples=15)
@given(lies_in(Header, Report), st.integers(0, 20), st.sampled_from([30, 1, 4]))
def test_hostile_fields_in_a_header(lie, first, packets):
    assert_survives(lambda header, chunk: (twisted(header, lie, BAD), chunk), first, packets)


@settings(max_examples=10)
@given(st.sampled_from([0, 1, 16, 4127, 4128, 16384, 1 << 17]), st.integers(0, 20), JOBS)
def test_hostile_chunks(size, first, job):
    def alter(header, chunk):
        return header, (chunk + b"\xff" * size)[:size][::-1] if chunk else b""

    assert_survives(alter, first, 30, **job)


def test_an_upload_of_garbage_is_never_applied(tmp_path):
    def alter(node, header, chunk):
        first_update = node.participation and node.view()["job"]["offered"] == 1
        return header, bytes(len(chunk)) if first_update else chunk

    world = beside(tmp_path, rogue(alter), min_size=4)
    assert_finishes(world)
    assert world.aggregator.host.dropped["masks_did_not_cancel"] == 1
    assert np.abs(world.aggregator.course.training.model.values).max() < 20


def spoil_updates(node, header, chunk):
    training = node.participation and node.view()["job"]["offered"]
    return header, bytes(len(chunk)) if training else chunk


def with_offer(change):
    change = cache(change)
    return restating(lambda s: replace(s, offer=s.offer and change(s.offer)))


def test_a_padded_offer_stops_neither_the_others_nor_a_restart(tmp_path):
    def padded(offer):
        body = encode(asdict(offer.read(UpdateOffer)) | {"padding": bytes((1 << 20) - 500)})
        return Signed(body, BAD.sign(UpdateOffer.purpose, body))

    world = beside(tmp_path, with_offer(padded), updates=30, timing={})
    world.run(15)
    world.restart(AGGREGATOR)
    assert_finishes(world)


def test_a_false_count_of_clipped_values_at_16_bits(tmp_path):
    def alter(node, header, chunk):
        if header.stream.startswith("upload/") and len(chunk) < grid_of().frame.size:
            words = np.frombuffer(chunk, "<i4").copy()
            words[[SIZE // 2, -4]] += 1 << 20  # The flag, and the checksum to match.
            chunk = words.tobytes()
        return header, chunk

    assert beside(tmp_path, rogue(alter), bits=16).run_to_end(2000)


def test_an_absurd_ledger_does_not_cost_the_results(tmp_path):
    def absurd(status):
        ledger = Spending("default", {status.job.hex(): (Charge(0.5, 1e-300, 10**12),)})
        return replace(status, spending=ledger.signed_by(BAD))

    world = beside(tmp_path, restating(absurd), dp=True)
    assert world.run_to_end(2000)
    assert Results.of(world.aggregator).write(tmp_path)["epsilon"]["a"] < 3


def test_a_weak_key_wastes_no_other_sites_update(tmp_path):
    def weak(offer):
        return replace(offer.read(UpdateOffer), key=bytes(32)).signed_by(BAD)

    world = beside(tmp_path, with_offer(weak), dp=True, updates=6)
    assert world.run_to_end(2000)
    assert world.aggregator.view()["sites"]["a"]["landed"] == 6


def test_a_site_whose_uploads_are_always_wrong(tmp_path):
    world = World(tmp_path, job_of(dp=True, updates=20), kinds={"d": rogue(spoil_updates)})
    assert world.run_to_end(2000)
    assert world.aggregator.view()["sites"]["a"]["landed"] >= 15


def test_a_private_job_whose_groups_all_expired_is_no_success(tmp_path):
    world = World(tmp_path, job_of(dp=True), "abd", kinds={"d": rogue(spoil_updates)})
    assert world.run_to_end(2000).error


def test_a_site_that_offers_unasked_and_never_uploads(tmp_path):
    held, last = {}, []

    def eager(status):
        last[:] = [status.offer or (last[0] if last else None)]
        if not last[0]:
            return status
        groups = world.aggregator.course.training.groups.open
        held.update(dict.fromkeys(id for id in groups if "d" in groups[id].offers))
        fields = {"sequence": len(held) + 1, "key": public_key(len(held).to_bytes(32, "big"))}
        offer = replace(last[0].read(UpdateOffer), **fields).signed_by(BAD)
        return replace(status, sequence=len(held) + 1, offer=offer, tickets=tuple(held))

    world = beside(tmp_path, restating(eager), updates=30, timing={})
    world.run(300, lambda: world.aggregator.ending or len(held) > 10)
    assert len(held) <= 10


def test_a_site_that_changes_its_offer_after_every_ticket(tmp_path):
    def alter(node, header, chunk):
        if header.stream.startswith("upload/") and not node.view()["job"]["offered"]:
            lie = SumOffer, "key", public_key(b"x" * 32)
            return twisted(replace(header, stream=""), lie, BAD), b""
        return header, chunk

    assert_finishes(beside(tmp_path, rogue(alter)), 20)


def test_a_site_that_stays_online_and_never_uploads_its_sum(tmp_path):
    def alter(node, header, chunk):
        if header.stream.startswith("upload/") and not node.view()["job"]["offered"]:
            return replace(header, stream=""), b""
        return header, chunk

    assert_finishes(beside(tmp_path, rogue(alter)), 300)


def test_a_site_that_flaps_does_not_fill_the_timeline(tmp_path):
    flaps = count()

    def flap(status):
        return replace(status, state="left" if next(flaps) % 2 else "failed")

    world = World(tmp_path, job_of(updates=10**6), kinds={"d": restating(flap)})
    world.run(5)
    for _ in range(500):
        world["d"].link.ask()
        world.poke("d")
    world.run(3)
    assert len(world.log(AGGREGATOR, "timeline")) < 100


def test_empty_chunks_do_not_keep_a_group_from_expiring(tmp_path):
    streams = []

    def alter(node, header, chunk):
        if header.stream.startswith("upload/") and node.view()["job"]["offered"]:
            streams.append(header.stream)
        return (replace(header, stream=streams[0]), b"") if streams else (header, chunk)

    world = beside(tmp_path, rogue(alter), min_size=4, timing={"expire_s": 30, "silence_s": 2})
    world.run(90)
    assert "expired" in {line["event"] for line in world.log(AGGREGATOR, "timeline")}
