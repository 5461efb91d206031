"""One scenario under fedq and under the baselines: time to a target loss, and where each ends."""

import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from msgspec.structs import replace

from fedq.contract import Learner
from fedq.errors import FedqError
from fedq.protocol.node import Array
from fedq_aggregator.results import Results, SavedModel
from fedq_scenarios.results.losses import Score, scorer
from fedq_scenarios.scenario import Faults, Scenario
from fedq_scenarios.schedule.windows import windows
from fedq_scenarios.simulator import baselines
from fedq_scenarios.simulator.simulation import Hooks, Simulation

_WAITING = "FedAvg, waiting for all"
# A deadline this far past a site's usual time lets it in.
_DEADLINE_MARGIN = 1.2
# Waiting for all is slow, so it may run this many times as long to find its time to target.
_OVERTIME = 20


@dataclass(frozen=True)
class Row:
    method: str
    # From the start of training; None if it never got there.
    time_to_target_s: float | None
    # When the scenario ends.
    final_loss: float
    worst_site_loss: float


@dataclass(frozen=True)
class Comparison:
    target_loss: float
    rows: list[Row]


def compare(
    scenario: Scenario, folder: Path, rounds: int, target: float | None = None
) -> Comparison:
    """The target is the loss after `rounds` of FedAvg with every site, unless it is given."""
    _require_comparable(scenario)
    versions: list[tuple[float, Array]] = []
    hooks = Hooks(on_version=lambda time_s, _, values: versions.append((time_s, values)))
    simulation = Simulation(scenario, folder, hooks)
    simulation.run()
    saved = Results.of(simulation.settled_aggregator()).model
    score_weights = saved and scorer(scenario, simulation.data, saved.metadata)
    if not saved or not score_weights:
        causes = "\n".join(f"{n}: {cause}" for n, cause in simulation.history.errors.items())
        raise FedqError("Training never began, so there is nothing to compare.", causes)

    def score(values: Array) -> Score:
        return score_weights(saved.layout.split(values))

    (start_s, initial), end_s = versions[0], simulation.clock.now
    sites = _sites(simulation, saved)
    if target is None:
        model = initial
        for _ in range(rounds):
            model = baselines.averaged(sites, model)
        target = score(model).loss
    least = scenario.job.groups.min_size
    cycles_s = [site.spec.train_s + 2 * site.transfer_s for site in sites]
    slowest_s, median_s = (_DEADLINE_MARGIN * f(cycles_s) for f in (max, statistics.median))
    start = sites, initial, start_s
    methods = {
        "fedq": iter(versions),
        _WAITING: baselines.wait_for_all(*start),
        "FedAvg, deadline fits the slowest": baselines.with_deadline(*start, slowest_s, least),
        "FedAvg, deadline fits the median": baselines.with_deadline(*start, median_s, least),
        "FedBuff": baselines.fedbuff(*start, least),
    }
    rows = []
    for name, run in methods.items():
        limit_s = _OVERTIME * end_s if name == _WAITING else scenario.duration_s
        reached_s, last = _follow(run, initial, score, target, end_s, limit_s)
        rows.append(Row(name, reached_s and reached_s - start_s, *score(last)))
    return Comparison(target, rows)


def _follow(
    run: Iterable[tuple[float, Array]],
    last: Array,
    score: Callable[[Array], Score],
    target: float,
    end_s: float,
    limit_s: float,
) -> tuple[float | None, Array]:
    """When it first reached the target, and its model at `end_s`."""
    reached_s = None
    for time_s, values in takewhile(lambda version: version[0] <= limit_s, run):
        if time_s <= end_s:
            last = values
        elif reached_s is not None:
            break
        # The margin is for rounding, which would deny FedAvg its own loss.
        if reached_s is None and score(values).loss <= target * (1 + 1e-6):
            reached_s = time_s
    return reached_s, last


def _sites(simulation: Simulation, saved: SavedModel) -> list[baselines.Site]:
    scenario, layout = simulation.scenario, saved.layout
    longer = replace(scenario, duration_s=min(_OVERTIME * simulation.clock.now, 1e9))
    sites = []
    for spec in scenario.each_site:
        samples, learner = simulation.learner_of(spec.name)

        def fit(values: Array, learner: Learner = learner) -> Array:
            return layout.flatten(learner.fit(layout.split(values)))

        online, chance = list(windows(longer, spec)), scenario.chance(spec.name)
        sites.append(baselines.Site(spec, samples, fit, online, layout.nbytes, chance))
    return sites


def _require_comparable(scenario: Scenario) -> None:
    if scenario.trainer or not scenario.job.trains:
        raise FedqError("A comparison needs a loss, which only the built-in models have.")
    if scenario.job.private:
        raise FedqError(
            "A comparison needs privacy.dp = false: the baselines keep no budget.",
            'Set it, with groups.mode = "open".',
        )
    if scenario.events or scenario.faults != Faults():
        raise FedqError(
            "The baselines follow links and speeds, but not [[events]] or [faults].",
            "Remove those to compare.",
        )
