"""Scoring and fitting on tables that are all in one place, to compare a federation against."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from fedq.contract import Weights
from fedq.tasks.fitting import Fitter
from fedq.tasks.metrics import measure
from fedq.tasks.network import Examples
from fedq.tasks.schema import read_schema
from fedq.tasks.settings import Training
from fedq.tasks.sources import read_source


class Scorer:
    """Reads the tables once, as the model with this `metadata` sees them, and pools their rows."""

    def __init__(self, metadata: Mapping[str, str], path: Path, *more: Path) -> None:
        self._schema = read_schema(metadata)
        parts = (self._schema.examples(read_source(each)) for each in (path, *more))
        self._examples = pool(examples[usable] for examples, usable in parts)
        self.samples = len(self._examples)

    def metrics(self, weights: Weights) -> dict[str, float]:
        """`loss`; then `r2` for an amount, `accuracy` for classes, and `auc` for two classes."""
        return measure(self._schema, weights, self._examples)

    def fit(self, training: Training | None = None) -> Weights:
        """The model of these rows alone, trained to convergence under `training`'s penalties."""
        return Fitter(self._examples, self._schema, training or Training()).alone()


def pool(parts: Iterable[Examples]) -> Examples:
    inputs, targets = zip(*((part.inputs, part.targets) for part in parts), strict=True)
    return Examples(np.concatenate(inputs), np.concatenate(targets))
