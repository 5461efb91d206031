"""Checks on all that the aggregator stores, against the sites' plain values.

The update rule is worked here as the protocol page states it, in float64 and on plain sums,
so that it shares no arithmetic with the code that it checks.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
import numpy as np

from fedq.contract import Profile
from fedq.job import Job
from fedq.protocol.encoding import Grid
from fedq.protocol.layout import Layout, Setup, peak
from fedq.protocol.messages import Signed, Ticket, UpdateOffer
from fedq.protocol.node import Array, Commit
from fedq_aggregator.core.groups import GroupRecord
from fedq_aggregator.core.model import ModelRecord, version_key
from fedq_aggregator.core.studies import OutcomeRecord
from fedq_aggregator.core.training import TrainingRecord
from fedq_scenarios.scenario import AGGREGATOR
from fedq_scenarios.simulator.memory import MemoryStore
from fedq_scenarios.simulator.wiretap import require
from fedq_sites.core.updates import UpdateRecord

T = TypeVar("T")
_FLOAT_ERROR = 2e-5


def _read(raw: bytes | Array | None, kind: type[T]) -> T:
    return msgspec.msgpack.decode(raw if isinstance(raw, bytes) else b"", type=kind)


@dataclass
class _Owed:
    """A landed contribution that its site has yet to hear of, in the memory's units."""

    values: Array
    rounding: float


class Audit:
    def __init__(self, job: Job, stores: Mapping[str, MemoryStore]) -> None:
        self._job, self._stores, self._store = job, stores, stores[AGGREGATOR]
        # The memory term is checked only while no site has lost any state.
        self.checks_memory = job.trains and not job.private
        self._layout: Layout | None = None
        # By the offer's signature: its key at the site, its values, and its frozen statistics.
        self._plain: dict[bytes, tuple[str, Array, list[int]]] = {}
        self._inputs: dict[tuple[str, str], Array] = {}
        self._tickets: dict[str, Signed] = {}
        self._samples: dict[str, int] = {}
        self._weighed: dict[str, int] = {}
        self._version = 0
        # Running totals: the sites' memories with what they are owed, and its rounding.
        self._records: Any = 0.0
        self._rounding = 0.0
        self._owed: dict[tuple[str, str], _Owed] = {}
        self._largest_memory = 0.0

    def on_site_commit(self, site: str, commit: Commit) -> None:
        for key, value in commit.writes.items():
            if key.endswith("/finished"):
                self.checks_memory = False
            elif isinstance(value, np.ndarray) and key.endswith("/values"):
                update = _read(commit.writes[key.removesuffix("/values")], UpdateRecord)
                self._plain[update.offer.signature] = key, value.astype(float), update.unchanged
                self._weighed[site] = update.offer.read(UpdateOffer).samples
            elif isinstance(value, np.ndarray) and key.endswith("/content"):
                self._inputs[site, key.split("/")[-2]] = value.copy()
            elif value is None and (owed := self._owed.pop((site, key), None)):
                self._records -= owed.values
                self._rounding -= owed.rounding
        for key, value in commit.writes.items():
            if self.checks_memory and self._layout and key.endswith("/memory"):
                parameters = self._layout.parameters
                for sign, memory in (1, value), (-1, self._stores[site].facts.get(key)):
                    if isinstance(memory, np.ndarray):
                        weight = sign * self._weighed[site]
                        self._records += weight * memory[:parameters].astype(float)
                        self._largest_memory = max(
                            self._largest_memory, weight * peak(memory[:parameters])
                        )
                self._check_memory(self._store.facts["memory"])

    def on_aggregator_commit(self, commit: Commit) -> None:
        for key, value in commit.writes.items():
            if value is None:
                continue
            if key == "training":
                self._layout = _read(_read(value, TrainingRecord).setup, Setup).layout
            elif key.startswith("profile/"):
                self._samples[key] = _read(value, Profile).samples
            elif key.startswith("group/"):
                ticket = _read(value, GroupRecord).ticket
                self._tickets[ticket.id[:8].hex()] = ticket
            elif key.startswith("outcome/") and key.endswith("/sum"):
                sites = _read(commit.writes[key.removesuffix("/sum")], OutcomeRecord).summed or []
                require(len(sites) >= self._job.groups.min_size, "a one-off sum had too few sites")
                plain = sum(self._inputs[site, key.split("/")[1]] for site in sites)
                require(np.array_equal(value, plain), "a one-off sum is not the plain sum")
        lines = [msgspec.json.decode(line) for log, line in commit.lines if log == "ledger"]
        if lines and self._layout:
            self._check_landings(self._layout, lines, commit)
        elif "model" in commit.writes:
            version = _read(commit.writes["model"], ModelRecord).version
            require(version == self._version, "the model moved without a ledger line")

    def _check_landings(self, layout: Layout, lines: list[dict[str, Any]], commit: Commit) -> None:
        facts, total = self._store.facts, sum(self._samples.values())
        clock = _read(facts["model"], ModelRecord).clock
        model = np.asarray(facts[version_key(self._version)], float)
        memory = np.asarray(facts.get("memory", 0.0), float) / (total * (10 + clock))
        parameters, statistics = slice(layout.parameters), slice(layout.parameters, None)
        slack = _FLOAT_ERROR * (peak(model) + peak(memory))
        for line in lines:
            self._version += 1
            require(line["version"] == self._version, "the ledger has a gap or a repeat")
            require(line["ticket"] in self._tickets, "a group landed twice, or was never stored")
            signed = self._tickets.pop(line["ticket"])
            require(f"group/{signed.id.hex()}" in commit.writes, "a landed group stayed open")
            summed, mass, late, rounding = self._plain_sum(layout, signed, model, clock, total)
            rate, share = min(line["gain"], 1 / mass), min(mass * late, 1)
            model[parameters] += rate * (mass * memory + summed[parameters])
            model[statistics] += share * (summed[statistics] / (mass * late) - model[statistics])
            if not self._job.private:
                memory = (memory + summed[parameters]) * (10 + clock) / (10 + clock + mass)
            clock += mass
            slack += rounding * len(lines)
        landed = np.asarray(commit.writes[version_key(self._version)])
        require(peak(landed - model) <= slack, f"version {self._version} is not the plain sum")
        self._check_memory(commit.writes.get("memory"))

    def _plain_sum(
        self, layout: Layout, signed: Signed, model: Array, clock: float, total: int
    ) -> tuple[Array, float, float, float]:
        """S, the group's mass, its late factor, and how far rounding may move its mean."""
        ticket = signed.read(Ticket)
        offers = [offer.read(UpdateOffer) for offer in ticket.offers]
        sites = {offer.site for offer in offers}
        require(len(sites) == len(offers) >= self._job.groups.min_size, "a sum had too few sites")
        head = ticket.head
        if head is None:
            raise TypeError("an update's ticket has a head")
        late, samples = (1 + clock - head.clock) ** -0.5, sum(offer.samples for offer in offers)
        unit = max(Grid(layout, self._job.groups.bits, head.ranges, len(offers)).units)
        summed, frozen = np.zeros(layout.size), set(range(len(layout.tensors)))
        rounding = len(offers) * unit
        for offer, envelope in zip(offers, ticket.offers, strict=True):
            require(envelope.signature in self._plain, f"an update of {offer.site} landed twice")
            key, values, unchanged = self._plain.pop(envelope.signature)
            frozen &= set(unchanged)
            values[: layout.parameters] *= max(0.1, (1 + head.clock - offer.base_clock) ** -0.5)
            for tensor, span, limit in zip(layout.tensors, layout.spans, head.ranges, strict=True):
                if self._job.groups.bits < 32 and not tensor.statistic:
                    values[span] *= limit / max(peak(values[span]), limit)
            rounding += _FLOAT_ERROR * peak(values)
            summed += late * offer.samples / total * values
            if self.checks_memory:
                worth = late * (10 + clock)
                owed = worth * offer.samples * values[: layout.parameters]
                self._owe(offer.site, key, _Owed(owed, worth * samples * unit))
        for span in (layout.spans[tensor] for tensor in frozen):
            summed[span] = late * samples / total * model[span]
        return summed, samples / total, late, rounding

    def _owe(self, site: str, key: str, owed: _Owed) -> None:
        self._owed[site, key] = owed
        self._records += owed.values
        self._rounding += owed.rounding
        self._largest_memory = max(self._largest_memory, peak(owed.values))

    def _check_memory(self, memory: bytes | Array | None) -> None:
        if self.checks_memory and isinstance(memory, np.ndarray):
            slack = 50 * _FLOAT_ERROR * self._largest_memory + max(self._rounding, 0)
            differs = peak(memory - self._records)
            require(differs <= slack, "the memory term differs from the sites' records")
