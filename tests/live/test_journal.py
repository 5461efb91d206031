import os

import msgspec

from fedq.job import parse_job
from fedq.protocol.identity import Identity, Roster
from fedq.protocol.node import Host, Received
from fedq_aggregator import journal
from fedq_aggregator.core.setup import AggregatorSetup
from fedq_scenarios.simulator.memory import MemoryStore


def test_a_journal_is_stored_as_it_grows_and_stops_at_its_limit_across_restarts(monkeypatch):
    monkeypatch.setattr(journal, "PENDING_BYTES", 50_000)
    monkeypatch.setattr(journal, "MAX_JOURNAL_BYTES", 500_000)
    own, *others = (Identity(bytes([number]) * 32) for number in range(4))
    roster = Roster(own.public, dict(zip("abc", (key.public for key in others), strict=True)))
    setup = AggregatorSetup(own, (roster,), parse_job({"task": {"kind": "custom"}}))
    store, commits = MemoryStore(), []
    for _ in range(3):
        node = journal.Journal(setup, Host(store, os.urandom, 0.0), 1 << 19)
        for _ in range(45):
            node.handle(0.0, Received("fedq/x/up/a", bytes(10_000)))
            if commit := node.poll(0.0).commit:
                store.commit(commit)
                commits.append(sum(len(line) for _, line in commit.lines))
    lines = store.logs[journal.LOG]
    kinds = [type(msgspec.msgpack.decode(line, type=journal.Entry)) for line in lines]
    assert max(commits) < 62_000
    assert 500_000 < sum(map(len, lines)) < 512_000
    assert (kinds.count(journal.Boot), kinds.index(journal.Full)) == (2, len(kinds) - 1)
