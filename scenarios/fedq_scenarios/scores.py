"""A model's loss on the sites' data. Only a scenario can know it: it holds all the data."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from fedq.contract import Weights
from fedq_scenarios.drift import Drift
from fedq_scenarios.scenario import Scenario


class Score(NamedTuple):
    loss: float
    worst_site_loss: float


class _Site(Protocol):
    samples: int

    def metrics(self, weights: Weights) -> dict[str, float]: ...


def scorer(
    scenario: Scenario, data: Mapping[str, Path], metadata: Mapping[str, str]
) -> Callable[[Weights], Score] | None:
    """None where fedq does not know the loss: a GWAS, or the user's own trainer."""
    if scenario.trainer or not scenario.job.trains:
        return None
    sites: Sequence[_Site]
    if scenario.job.kind == "custom":
        sites = [Drift(path) for path in data.values()]
    else:
        from fedq.tasks.scoring import Scorer

        sites = [Scorer(metadata, path) for path in data.values()]

    def score(weights: Weights) -> Score:
        losses = [site.metrics(weights)["loss"] for site in sites]
        return Score(float(np.average(losses, weights=[s.samples for s in sites])), max(losses))

    return score
