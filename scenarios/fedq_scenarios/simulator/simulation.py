"""A whole federation in virtual time, checked after every step."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from fedq.contract import Charge, Learner
from fedq.errors import FedqError
from fedq.protocol.identity import Identity, Roster
from fedq.protocol.node import Array, Commit, Effects, Event, Host, Node, Packet
from fedq.runtime.endpoint import DEFAULT_CHUNK_BYTES
from fedq.tasks.custom import load_trainer
from fedq_aggregator.core.aggregator import Aggregator
from fedq_aggregator.core.setup import AggregatorSetup
from fedq_scenarios.generated.cohorts import site_data, trainer_of
from fedq_scenarios.results.folder import DATA, SITES
from fedq_scenarios.scenario import AGGREGATOR, BROKER, Scenario, SiteSpec
from fedq_scenarios.schedule.agenda import Agenda, Step, late_joiners
from fedq_scenarios.simulator.audit import Audit
from fedq_scenarios.simulator.clock import Clock
from fedq_scenarios.simulator.network import Network
from fedq_scenarios.simulator.process import N, Process
from fedq_scenarios.simulator.wiretap import Wiretap
from fedq_sites.core.setup import Grant, JobRequest, SiteSetup
from fedq_sites.core.site import Site

_AGGREGATOR_SPEC = SiteSpec("coordinator", train_s=0, latency_s=0.001, bytes_per_s=1.25e9)


class AdmitAll:
    """A scenario approves its own job."""

    def admit(self, request: JobRequest) -> Grant:
        return Grant()

    def afford(self, request: JobRequest, plan: tuple[Charge, ...]) -> None:
        pass


@dataclass
class Hooks:
    on_step: Callable[[float, str, Event | None, Effects], None] | None = None
    on_version: Callable[[float, int, Array], None] | None = None
    aggregator: type[Aggregator] = Aggregator


@dataclass
class History:
    # What really befell each party, which the aggregator can only guess at.
    incidents: list[Step] = field(default_factory=list)
    errors: dict[str, str] = field(default_factory=dict)


class Simulation:
    def __init__(self, scenario: Scenario, folder: Path, hooks: Hooks | None = None) -> None:
        """`folder` gets generated data, and what stays at each site."""
        self.scenario, self.clock, self.history = scenario, Clock(), History()
        self._hooks = hooks or Hooks()
        self.network = Network(self.clock, scenario.faults, scenario.chance("network"))
        self.data = site_data(scenario, folder / DATA)
        keys = {
            name: Identity(scenario.chance("key", name).randbytes(32))
            for name in (AGGREGATOR, *self.data)
        }
        publics = {name: keys[name].public for name in self.data}
        roster = Roster(keys[AGGREGATOR].public, publics, pod_size=scenario.job.groups.min_size)
        trainer = load_trainer(reference) if (reference := trainer_of(scenario)) else None
        self.setups = {
            name: SiteSetup(
                name, keys[name], (roster,), path, folder / SITES / name, AdmitAll(), trainer
            )
            for name, path in self.data.items()
        }
        self.setup = AggregatorSetup(keys[AGGREGATOR], (roster,), scenario.job)
        self.aggregator = self._process(_AGGREGATOR_SPEC, self._build_aggregator, AGGREGATOR)
        self.sites = {
            site.name: self._process(site, partial(self._build_site, site.name), site.name)
            for site in scenario.each_site
        }
        self._processes: dict[str, Process[Any]] = {AGGREGATOR: self.aggregator, **self.sites}
        stores = {name: process.store for name, process in self._processes.items()}
        self._wiretap = Wiretap(scenario.job, keys[AGGREGATOR], roster, stores)
        self._audit = Audit(scenario.job, stores)
        self._backups: dict[str, dict[str, bytes | Array]] = {}
        self._agenda = Agenda(scenario, self.clock, self.apply)
        self._begin()

    @property
    def ended(self) -> bool:
        return self.aggregator.node is not None and self.aggregator.node.ending is not None

    def run(self, until_s: float | None = None) -> None:
        self.clock.run(self.scenario.duration_s if until_s is None else until_s, lambda: self.ended)

    def log(self, name: str) -> list[dict[str, Any]]:
        return [msgspec.json.decode(line) for line in self.aggregator.store.logs[name]]

    def settled_aggregator(self) -> Aggregator:
        """With all that it knows on its disk; restarted if the run ended while it was dead."""
        node = self.aggregator.node or self.aggregator.fresh_node()
        node.host.flush()
        if commit := node.host.take(self.clock.now).commit:
            self.aggregator.store.commit(commit)
        return node

    def learner_of(self, name: str) -> tuple[int, Learner]:
        """A site's sample count and its local training, for the baselines."""
        node = self.sites[name].node
        participation = node.participation if node else None
        if not (participation and participation.updates and participation.updates.learner):
            raise FedqError(f"{name} never began to train, so it cannot be compared.")
        return participation.updates.progress.samples or 1, participation.updates.learner

    def _process(self, spec: SiteSpec, build: Callable[[Host], N], name: str) -> Process[N]:
        chance, faults = self.scenario.chance("process", name), self.scenario.faults
        return Process(name, spec, build, self.clock, self.network, faults, chance, self)

    def _build_aggregator(self, host: Host) -> Aggregator:
        return self._hooks.aggregator(self.setup, host, DEFAULT_CHUNK_BYTES)

    def _build_site(self, name: str, host: Host) -> Site:
        return Site(self.setups[name], host, DEFAULT_CHUNK_BYTES)

    def _begin(self) -> None:
        late = late_joiners(self.scenario)
        for site in self.sites.values():
            self.network.cut(site.port, "link")
        for name, process in self._processes.items():
            if name not in late:
                process.start()
        self._agenda.begin()

    def apply(self, step: Step) -> None:
        self.history.incidents.append(step._replace(at_s=self.clock.now))
        if step.who == BROKER:
            self.network.set_broker(up=False)  # So a restart loses all, as a wipe does.
            self.network.set_broker(up=step.do != "kill")
            return
        process = self._processes[step.who]
        match step.do:
            case "link_down" | "disconnect":
                self.network.cut(process.port, "link" if step.do == "link_down" else "event")
            case "link_up" | "connect":
                self.network.mend(process.port, "link" if step.do == "link_up" else "event")
            case "kill":
                process.kill()
            case "restart":
                process.start()
            case "join" | "leave":
                self.setups[step.who] = replace(self.setups[step.who], leaving=step.do == "leave")
                process.start()
            case "backup":
                self._backups[step.who] = dict(process.store.facts)
            case _:
                self._harm_state(process, step.do)

    def _harm_state(self, process: Process[Node], how: str) -> None:
        running, store = process.node is not None, process.store
        process.kill()
        if how == "damage":
            store.damage()
        else:
            store.facts = dict(self._backups.get(process.name, {})) if how == "restore" else {}
            self._wiretap.forget(process.name)
        self._audit.checks_memory = False
        if running:
            process.start()

    # What the processes report

    def on_step(self, party: str, event: Event | None, effects: Effects) -> None:
        for entry in effects.logged:
            if entry.level == "error":
                self.history.errors[party] = entry.fields["cause"]
        if self._hooks.on_step:
            self._hooks.on_step(self.clock.now, party, event, effects)

    def on_commit(self, party: str, commit: Commit) -> None:
        if party != AGGREGATOR:
            self._wiretap.on_commit(party, commit)
            self._audit.on_site_commit(party, commit)
            return
        self._audit.on_aggregator_commit(commit)
        for key, value in commit.writes.items():
            if self._hooks.on_version and key.startswith("version/") and value is not None:
                self._hooks.on_version(self.clock.now, int(key.partition("/")[2]), np.array(value))

    def on_packet(self, party: str, packet: Packet) -> None:
        if party != AGGREGATOR and self._wiretap.on_packet(party, packet[1]):
            self._agenda.on_uploading(party)

    def on_crash(self, party: str) -> None:
        self.history.incidents.append(Step(self.clock.now, "crash", party))
