"""Scoring and fitting on tables that are all in one place, to compare a federation against."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from fedq.contract import Weights
from fedq.tables import read_table
from fedq.tasks.fitting import Fitter
from fedq.tasks.metrics import measure
from fedq.tasks.network import Examples, initial_weights
from fedq.tasks.schema import Schema, read_schema
from fedq.tasks.settings import Training


class Scorer:
    """Reads the tables once, as the model with this `metadata` sees them, and pools their rows."""

    def __init__(self, metadata: Mapping[str, str], path: Path, *more: Path) -> None:
        self._schema = read_schema(metadata)
        parts = (self._schema.examples(read_table(each)) for each in (path, *more))
        self._examples = pool(examples[usable] for examples, usable in parts)
        self.samples = len(self._examples)

    def metrics(self, weights: Weights) -> dict[str, float]:
        """`loss`; then `r2` for an amount, `accuracy` for classes, and `auc` for two classes."""
        return measure(self._schema, weights, self._examples)

    def fit(self, training: Training | None = None) -> Weights:
        """The model of these rows alone, trained to convergence under `training`'s penalties."""
        return fit_alone(self._schema, self._examples, training or Training())


def pool(parts: Iterable[Examples]) -> Examples:
    inputs, targets = zip(*((part.inputs, part.targets) for part in parts), strict=True)
    return Examples(np.concatenate(inputs), np.concatenate(targets))


def fit_alone(schema: Schema, examples: Examples, training: Training) -> Weights:
    return Fitter(examples, schema.link, training).alone(initial_weights(schema.sizes))
