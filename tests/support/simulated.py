"""Small federations in the simulator."""

import textwrap
from pathlib import Path

from fedq_aggregator.results import Results
from fedq_scenarios.scenario import parse_scenario
from fedq_scenarios.simulator.simulation import Simulation

OPEN = {"privacy": {"dp": False}, "groups": {"mode": "open"}}


def custom_job(updates, **groups):
    return {
        "task": {"kind": "custom"},
        "training": {"updates": updates},
        "privacy": {"dp": False},
        "groups": {"mode": "open", **groups},
    }


def with_trainer(folder, source, sites):
    """A scenario's `trainer` and `sites`. Each site's `says` is the text of its data file."""
    (folder / "trainer.py").write_text("import numpy as np\n" + textwrap.dedent(source))
    listed = []
    for number, site in enumerate(map(dict, sites)):
        (path := folder / f"{number}.txt").write_text(str(site.pop("says")))
        listed.append({"name": f"site-{number}", "data": str(path), **site})
    return {"trainer": f"{folder / 'trainer.py'}:Trainer", "sites": listed}


def simulate(folder, hooks=None, **table):
    simulation = Simulation(parse_scenario(table, Path()), folder, hooks)
    simulation.run()
    return simulation


def model_of(simulation):
    model = Results.of(simulation.settled_aggregator()).model
    return model.layout.split(model.values)


def summary_of(simulation):
    return Results.of(simulation.settled_aggregator()).summary
