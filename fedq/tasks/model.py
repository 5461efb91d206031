"""A trained model: its weights, its metadata, and its predictions."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from fedq.contract import Weights
from fedq.errors import FedqError
from fedq.tables import read_table
from fedq.tasks.network import Network
from fedq.tasks.schema import Schema, read_schema

MODEL_FILE = "model.safetensors"


@dataclass(frozen=True)
class Model:
    weights: Weights = field(repr=False)
    metadata: Mapping[str, str] = field(repr=False)
    source: str = "The model"

    @cached_property
    def schema(self) -> Schema:
        """A built-in model's columns, scaling and labels."""
        schema = read_schema(self.metadata, self.source)
        if not schema.fits(self.weights):
            raise FedqError(f"{self.source} has weights that do not match its metadata.")
        return schema

    def predict(self, path: Path | str) -> dict[str, NDArray[Any]]:
        """Columns by name, a row for each of the table's: `prediction`, then any probabilities."""
        schema = self.schema
        network = Network(self.weights, schema.link)
        scores = network.scores(schema.inputs(read_table(path))).astype(np.float64)
        target = schema.target
        if target.levels is None:
            return {"prediction": scores[:, 0] * target.scale + target.center}
        chances = network.activate(scores)
        labels = _typed(target.levels)
        if schema.link == "logistic":
            return {"prediction": labels[(scores[:, 0] > 0) * 1], "probability": chances[:, 0]}
        by_label = {f"probability_{name}": chances[:, i] for i, name in enumerate(target.levels)}
        return {"prediction": labels[scores.argmax(axis=1)], **by_label}

    def save(self, folder: Path | str) -> None:
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        partial = folder / f"{MODEL_FILE}.partial"
        partial.write_bytes(safetensors.numpy.save(self.weights, dict(self.metadata)))
        partial.replace(folder / MODEL_FILE)


def _typed(labels: tuple[str, ...]) -> NDArray[Any]:
    """Whole numbers as integers, so that predictions compare equal to a column of them."""
    whole = all(label.removeprefix("-").isdecimal() and len(label) < 16 for label in labels)
    return np.array([int(label) for label in labels] if whole else labels)


def load(folder: Path | str) -> Model:
    """The model in a job's results folder, or in a safetensors file."""
    path = Path(folder)
    path = path if path.is_file() else path / MODEL_FILE
    try:
        return parse_model(path.read_bytes(), str(path))
    except OSError as error:
        raise FedqError(
            f"Cannot read {path}: {error.strerror}.", "Name the --out folder of a training job."
        ) from None


def parse_model(data: bytes, source: str) -> Model:
    try:
        weights = safetensors.numpy.load(data)
    except (safetensors.SafetensorError, KeyError):
        raise FedqError(f"{source} is not a model file, or is damaged.") from None
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    return Model(weights, header.get("__metadata__") or {}, source)
