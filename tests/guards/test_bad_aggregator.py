"""Bad briefs to a site. It may leave the job, but its process lives, and nothing leaks."""

import tempfile
from itertools import count
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from fedq.contract import MAX_TRANSFER_BYTES
from fedq.job import Timing
from fedq.protocol.link import Header, Report
from fedq.protocol.messages import (
    Asked,
    Brief,
    End,
    Head,
    Landing,
    Order,
    Parcel,
    Terms,
    Ticket,
    Verdict,
)
from fedq_aggregator.core.aggregator import Aggregator
from fedq_scenarios.scenario import AGGREGATOR
from guards.liar import HEAD, Liar, looks_uniform
from guards.rogue import lies_in, rogue, twisted
from guards.world import World, identity, job_of

FIELDS = Brief, Order, Head, Ticket, Verdict, Landing, Asked, End, Parcel, Terms, Header, Report


@settings(max_examples=40)
@given(
    lies_in(*FIELDS),
    st.integers(0, 60),
    st.sampled_from([60, 1, 6]),
    st.sampled_from([{}, {"dp": True}, {"bits": 8}, {"mode": "pods"}]),
)
def test_hostile_fields_in_a_brief(lie, first, packets, job):
    sent, uploads = count(), []

    def alter(node, header, chunk):
        lying = first <= next(sent) < first + packets
        return twisted(header, lie, identity(AGGREGATOR)) if lying else header, chunk

    def overhear(node, header, chunk):
        if header.stream.startswith("upload/"):
            uploads.append(chunk)
        return header, chunk

    with tempfile.TemporaryDirectory() as folder:
        kinds = {AGGREGATOR: rogue(alter, Aggregator), "a": rogue(overhear)}
        world = World(Path(folder), job_of(**job), "abc", kinds=kinds)
        world.run_to_end(20)
        assert all(map(looks_uniform, uploads))
        assert sum(charge.steps for charge in world["a"].view()["charges"]) <= 4
        world.restart("a")
        world.run(3)


@pytest.mark.parametrize(
    "fields",
    [{"setup": Parcel(0, b"x")}, {"end": End(head=replace(HEAD, model=Parcel(0, b"x")))}],
    ids=["setup", "final model"],
)
def test_an_empty_parcel_with_a_wrong_hash(tmp_path, fields):
    liar = Liar(tmp_path, job_of(), "a", begin=False)
    liar.begin(job_of(), **fields)
    assert "wrong_content" in liar.refusals("a") or liar.status("a").state == "failed"


def test_a_huge_parcel_on_a_machine_without_the_memory(tmp_path):
    resource, psutil = pytest.importorskip("resource"), pytest.importorskip("psutil")
    liar, before = Liar(tmp_path, job_of(), "a"), resource.getrlimit(resource.RLIMIT_AS)
    room = psutil.Process().memory_info().vms + (2 << 30)
    resource.setrlimit(resource.RLIMIT_AS, (room, before[1]))
    try:
        liar.say("a", questions=(Asked(b"q", "exact", Parcel(MAX_TRANSFER_BYTES, b"x")),))
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
    assert liar.status("a").answers.get(b"q") is None or liar.status("a").answers[b"q"].declined


def test_a_job_cannot_make_a_site_flood_its_link(tmp_path):
    liar = Liar(tmp_path, job_of(), "a", begin=False)
    liar.begin(replace(job_of(), timing=Timing(silence_s=1e-3)), seconds=0.5)
    assert liar["a"].link.sent_bytes < 20_000


def test_a_burst_of_jobs_does_not_each_open_the_data(tmp_path):
    liar = Liar(tmp_path, job_of(), "a", begin=False)
    for nonce in range(100):
        liar.begin(job_of(), bytes([nonce]), seconds=0)
    liar.run(5)
    assert len(list((tmp_path / "a").iterdir())) < 10


def test_abandoned_jobs_do_not_pile_up_at_a_site(tmp_path):
    liar = Liar(tmp_path, job_of(), "a", begin=False)
    for nonce in range(8):
        liar.begin(job_of(), bytes([nonce]))
        liar.train("a")
    assert len({key.split("/")[1] for key in liar["a"].host.keys("job/")}) == 5
