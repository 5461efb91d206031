"""Real nodes on the simulator's network, where a test may put its own in any party's place."""

import random
from functools import partial

import msgspec

from fedq.job import parse_job
from fedq.protocol.identity import Identity, Roster, digest
from fedq_aggregator.core.aggregator import Aggregator
from fedq_aggregator.core.setup import AggregatorSetup
from fedq_scenarios.scenario import AGGREGATOR, Faults, SiteSpec
from fedq_scenarios.simulator.clock import Clock
from fedq_scenarios.simulator.network import Network
from fedq_scenarios.simulator.process import Process
from fedq_scenarios.simulator.simulation import AdmitAll
from fedq_sites.core.setup import SiteSetup
from fedq_sites.core.site import Site

CHUNK_BYTES = 64 << 10
SAMPLES = {"a": 500, "b": 300, "c": 150, "d": 400, "e": 250, "f": 100}


def identity(name):
    return Identity(digest("test key", name.encode()))


def roster_of(names, **more):
    keys = {name: identity(name).public for name in names}
    return Roster(identity(AGGREGATOR).public, keys, **more)


def job_of(*, dp=False, updates=3, timing=None, **groups):
    return parse_job(
        {
            "task": {"kind": "custom"},
            "training": {"updates": updates},
            "privacy": {"dp": dp},
            "groups": {"mode": "open", **groups},
            "timing": timing or {},
        }
    )


class _Unobserved:
    def __getattr__(self, _):
        return lambda *_: None


class World:
    """Training takes about a second, and a step of the study `study_s`."""

    def __init__(self, folder, job, names="abcd", *, kinds=None, policy=None, study_s=0.0):
        self.job, self.roster, self.clock = job, roster_of(names), Clock()
        self._kinds = kinds or {}
        self.network = Network(self.clock, Faults(), random.Random(0))
        self.setups = {
            AGGREGATOR: AggregatorSetup(identity(AGGREGATOR), (self.roster,), job),
        }
        for name in names:
            (data := folder / f"{name}.txt").write_text(str(SAMPLES[name]))
            self.setups[name] = SiteSetup(
                name, identity(name), (self.roster,), data, folder / name, policy or AdmitAll()
            )
        self.parties = {
            name: Process(
                name,
                SiteSpec("any", train_s=100 * study_s if name == AGGREGATOR else 1.0),
                partial(self._build, name),
                self.clock,
                self.network,
                Faults(),
                random.Random(name),
                _Unobserved(),
            )
            for name in self.setups
        }
        for party in self.parties.values():
            party.start()

    def __getitem__(self, name):
        return self.parties[name].node

    @property
    def aggregator(self):
        return self[AGGREGATOR]

    def run(self, seconds, until=lambda: False):
        self.clock.run(self.clock.now + seconds, until)

    def run_to_end(self, seconds=600):
        self.run(seconds, lambda: self.aggregator.ending)
        return self.aggregator.ending

    def poke(self, name):
        """Let a node act on what the test has changed."""
        self.parties[name].port.deliver(None)

    def restart(self, name, facts=None):
        """With `facts`, from a backup."""
        if facts is not None:
            self.parties[name].store.facts = dict(facts)
        self.parties[name].start()

    def backup(self, name):
        return dict(self.parties[name].store.facts)

    def log(self, name, log):
        return [msgspec.json.decode(line) for line in self.parties[name].store.logs[log]]

    def _build(self, name, host):
        kind = self._kinds.get(name, Aggregator if name == AGGREGATOR else Site)
        return kind(self.setups[name], host, CHUNK_BYTES)
