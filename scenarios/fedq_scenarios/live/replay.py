"""Feeding a live run's journal to a fresh aggregator, to see that nothing differs."""

import tempfile
from collections.abc import Iterator
from itertools import tee
from pathlib import Path

import msgspec

from fedq.errors import FedqError
from fedq.protocol.identity import Identity
from fedq.protocol.masks import KeyedEntropy
from fedq.protocol.node import Event, Finished, Host, Received, Work
from fedq.provisioning.files import read_document
from fedq.runtime.store import Store
from fedq_aggregator import journal
from fedq_aggregator.core.aggregator import Aggregator
from fedq_aggregator.core.setup import AggregatorSetup
from fedq_aggregator.journal import Boot, Entry, Full, Handle, Poll
from fedq_aggregator.results import Results
from fedq_scenarios.live.export import export_log, federation_of
from fedq_scenarios.live.pace import pace_path
from fedq_scenarios.results.differences import compare_lines, compare_results
from fedq_scenarios.results.folder import LIVE
from fedq_scenarios.simulator.memory import MemoryStore


class _Speed(msgspec.Struct):
    speed: float


def replay_journal(folder: Path) -> str:
    """Returns what was reproduced, or raises with the first thing that was not."""
    workspace = folder / LIVE
    if not (workspace / "state" / "state.db").exists() or not (folder / "summary.json").exists():
        raise FedqError(f"{folder} holds no journal of a whole run.", "Run the scenario again.")
    speed = read_document(pace_path(workspace), _Speed, "the pace of a live run").speed
    replay = _Replay(federation_of(folder).identity, speed)
    with Store(workspace / "state") as store:
        first, second = tee(replay.steps(_entries(store)))
        events = compare_lines("event", (then for then, _ in first), (now for _, now in second))
    with tempfile.TemporaryDirectory() as scratch:
        Results.of(replay.settled()).write(Path(scratch))
        export_log(Path(scratch), "ledger", replay.store.logs["ledger"], speed)
        lives = f"{len(replay.boots)} start{'s' * (len(replay.boots) > 1)} of the aggregator"
        return f"{events:,} events over {lives}, " + compare_results(folder, Path(scratch))


def _entries(store: Store) -> Iterator[Entry]:
    decoder = msgspec.msgpack.Decoder(Entry)
    for number, line in enumerate(store.lines(journal.LOG), 1):
        try:
            entry = decoder.decode(line)
        except msgspec.DecodeError:
            raise FedqError(
                f"Entry {number} of the journal in {store.folder} is damaged."
            ) from None
        if isinstance(entry, Boot) and entry.format > journal.JOURNAL_VERSION:
            raise FedqError(f"{store.folder} was recorded by a newer fedq.", "Upgrade fedq.")
        yield entry


class _Replay:
    def __init__(self, identity: Identity, speed: float) -> None:
        self.store = MemoryStore()
        self.boots: list[Boot] = []
        self._node: Aggregator | None = None
        self._identity, self._speed = identity, speed
        self._work: dict[int, Work] = {}

    def steps(self, entries: Iterator[Entry]) -> Iterator[tuple[str, str]]:
        """Each step of the aggregator, as it was recorded and as it is replayed."""
        inputs: list[str] = []
        for entry in entries:
            match entry, self._node:
                case Boot() as boot, _:
                    self.boots.append(boot)
                    self._node, self._work = self._boot(boot), {}
                    inputs = ["start"]
                case Handle(now, event), Aggregator() as node:
                    node.handle(now, self._redone(event))
                    inputs.append(_describe(event))
                case Poll(now, recorded), Aggregator() as node:
                    replayed = self._poll(node, now)
                    time_s, what = node.federation.elapsed_s * self._speed, ", ".join(inputs[:5])
                    step = f"at {time_s:.3f} s, aggregator: {what or 'timer'}, with effects "
                    yield step + recorded.hex(), step + replayed.hex()
                    inputs = []
                case Full(), _:
                    raise FedqError(
                        f"The journal ends at its limit of {journal.MAX_JOURNAL_BYTES >> 20} MiB. "
                        "Nothing differs up to there, and the rest cannot be replayed.",
                        "It holds every upload, so use a smaller model or fewer updates.",
                    )

    def settled(self) -> Aggregator:
        """One that was killed may have known more than it had stored."""
        if self._node is None:
            raise FedqError("The run's journal is empty.", "Run the scenario again.")
        return self._node if self._node.ending else self._boot(self.boots[-1])

    def _boot(self, boot: Boot) -> Aggregator:
        setup = AggregatorSetup(
            self._identity,
            boot.rosters,
            boot.job,
            boot.earlier_model,
            boot.wait_for_all,
            boot.spending,
        )
        host = Host(self.store, KeyedEntropy(boot.seed), boot.now)
        return Aggregator(setup, host, boot.chunk_bytes)

    def _redone(self, event: Event) -> Event:
        if not isinstance(event, Finished):
            return event
        if event.work not in self._work:
            raise FedqError(f"The replay differs: it never started work number {event.work}.")
        return self._work.pop(event.work).run()

    def _poll(self, node: Aggregator, now: float) -> bytes:
        effects = node.poll(now)
        self._work |= {work.number: work for work in effects.work}
        if effects.commit:
            self.store.commit(effects.commit)
        return effects.digest()


def _describe(event: Event) -> str:
    if isinstance(event, Received):
        return f"received from {event.topic.rpartition('/')[2]}"
    return type(event).__name__.lower()
