"""A trained model: its weights, its metadata, and its predictions."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors.numpy
from numpy.typing import NDArray

from fedq.contract import Weights
from fedq.errors import FedqError
from fedq.runtime.exports import replace_file
from fedq.tasks.schema import Schema, read_schema
from fedq.tasks.sources import read_source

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

    def predict(self, path: Path | str, keep: Sequence[str] = ()) -> dict[str, NDArray[Any]]:
        """Columns by name: those that `keep` names, `prediction`, and any probabilities."""
        from fedq.tasks.predictions import predict  # It reads a table, which a study never does.

        return predict(self.schema, self.weights, path, [keep] if isinstance(keep, str) else keep)

    def score_file(self, genotypes: Path | str | None = None) -> str:
        """A polygenic model's weights, as `plink2 --score FILE header cols=+scoresums` takes them.

        They are per copy, in the trait's units or in log odds. Given a folder of `genotypes`,
        variants go by that set's own names and strand.
        """
        schema = self.schema
        if (panel := schema.variants) is None or schema.kind not in ("linear", "logistic"):
            raise FedqError(f"{self.source} is not a linear or logistic model of genotypes.")
        per_copy = self.weights["weight"][0, -len(panel.keys) :] * (
            schema.target.scale / panel.scales
        )
        by_key = dict(zip(panel.keys, per_copy.tolist(), strict=True))
        listed = read_source(genotypes).cohort.spelling(panel.keys) if genotypes else panel
        rows = zip(listed.keys, listed.names, listed.alleles, strict=True)
        return "ID\tALLELE\tWEIGHT\n" + "".join(f"{n}\t{a}\t{by_key[k]:.8g}\n" for k, n, a in rows)

    def save(self, folder: Path | str) -> None:
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        data = safetensors.numpy.save(self.weights, dict(self.metadata) or None)
        replace_file(folder / MODEL_FILE, lambda draft: draft.write_bytes(data))


def load(folder: str | os.PathLike[str]) -> Model:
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
