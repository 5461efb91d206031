"""A job run by the real site and aggregator logic, in virtual time, with all that passed kept."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fedq.contract import Weights, decode
from fedq.errors import BrokenInvariantError
from fedq.protocol.messages import Signed
from fedq.protocol.node import Array, Effects, Event
from fedq.tasks.network import Examples
from fedq.tasks.schema import read_schema
from fedq.tasks.sources import read_source
from fedq_aggregator.core.groups import GroupRecord
from fedq_aggregator.results import Results
from fedq_scenarios.demos.uploads import Uploads, grid_of, values_of
from fedq_scenarios.generated.people import People
from fedq_scenarios.scenario import AGGREGATOR, parse_scenario
from fedq_scenarios.simulator.simulation import Hooks, Simulation


class Observed:
    def __init__(
        self, job: Mapping[str, Any], people: Mapping[str, People], folder: Path, seed: int
    ) -> None:
        self.people = people
        # Each site's first update before its masks: what it would send if there were none.
        self.unmasked: dict[str, Array] = {}
        self.versions: dict[int, Array] = {}
        self._tickets: dict[str, Signed] = {}
        sites = [
            {"name": name, "data": str(each.cohort), "train_s": 60 + 5 * number}
            for number, (name, each) in enumerate(people.items())
        ]
        scenario = parse_scenario({"job": job, "sites": sites, "seed": seed}, folder)
        simulation = Simulation(scenario, folder, Hooks(self._on_step, self._keep))
        self._uploads = Uploads(simulation.setup.identity, simulation.setup.roster)
        simulation.run()
        model = Results.of(simulation.settled_aggregator()).model
        if model is None or simulation.history.errors:
            raise BrokenInvariantError(f"the demo's job failed: {simulation.history.errors}")
        self.job, self.ledger = scenario.job, simulation.log("ledger")
        self.layout, self.schema = model.layout, read_schema(model.metadata)

    def read(self, landing: Mapping[str, Any], *sites: str) -> Array:
        """The sum of these members' uploads, as the aggregator can read it."""
        ticket = self._tickets[landing["ticket"]]
        grid = grid_of(ticket, self.layout)
        return values_of(self._uploads.add(ticket, grid, *sites), grid)

    def examples(self, path: Path) -> Examples:
        return self.schema.examples(read_source(path))[0]

    def typical_model(self) -> Weights:
        return self.layout.split(np.mean([*self.versions.values()], axis=0))

    def _keep(self, _time_s: float, version: int, values: Array) -> None:
        self.versions[version] = values

    def _on_step(self, _time_s: float, party: str, _event: Event | None, effects: Effects) -> None:
        for packet in effects.packets:
            self._uploads.hear(*packet)
        for key, value in effects.commit.writes.items() if effects.commit else ():
            if party == AGGREGATOR and key.startswith("group/") and isinstance(value, bytes):
                ticket = decode(value, GroupRecord).ticket
                self._tickets[ticket.id[:8].hex()] = ticket
            elif "/update/" in key and isinstance(value, np.ndarray):
                self.unmasked.setdefault(party, value.copy())
