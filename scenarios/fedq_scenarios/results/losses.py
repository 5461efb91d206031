"""A model's loss on the sites' data. Only a scenario or a demo can know it: it holds them all."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from fedq.contract import Weights
from fedq.protocol.node import Stored
from fedq.runtime.exports import read_log
from fedq_aggregator.results import kept_model, kept_versions
from fedq_scenarios.generated.drift import Drift
from fedq_scenarios.results.folder import write_log
from fedq_scenarios.scenario import Scenario


class Score(NamedTuple):
    loss: float
    worst_site_loss: float


class _Site(Protocol):
    samples: int

    def metrics(self, weights: Weights) -> dict[str, float]: ...


Scoring = Callable[[Weights], Score]


def scorer(
    scenario: Scenario, data: Mapping[str, Path], metadata: Mapping[str, str]
) -> Scoring | None:
    """None where fedq does not know the loss: a GWAS, or the user's own trainer."""
    if scenario.trainer or not scenario.job.trains:
        return None
    if scenario.job.kind == "custom":
        return partial(_score, [Drift(path) for path in data.values()])
    return table_scorer(data.values(), metadata)


def table_scorer(tables: Iterable[Path], metadata: Mapping[str, str]) -> Scoring:
    from fedq.tasks.scoring import Scorer

    return partial(_score, [Scorer(metadata, path) for path in tables])


def _score(sites: Sequence[_Site], weights: Weights) -> Score:
    losses = [site.metrics(weights)["loss"] for site in sites]
    return Score(float(np.average(losses, weights=[s.samples for s in sites])), max(losses))


def kept_weights(stored: Stored) -> Iterator[tuple[int, Weights]]:
    for version in kept_versions(stored):
        model = kept_model(stored, version)
        yield version, model.layout.split(model.values)


def write_losses(out: Path, score: Scoring, versions: Iterable[tuple[int, Weights]]) -> float:
    """Once the ledger and the timeline are in `out`. Returns the last version's loss."""
    times = {line["version"]: line["time_s"] for line in read_log(out / "ledger.jsonl")}
    timeline = read_log(out / "timeline.jsonl")
    times[0] = next(line["time_s"] for line in timeline if line["event"] == "training")
    lines = [
        {"version": version, "time_s": times[version], **score(weights)._asdict()}
        for version, weights in versions
    ]
    write_log(out / "losses.jsonl", lines)
    return float(lines[-1]["loss"])
