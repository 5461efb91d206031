"""A model applied to a table, with its output lined up against the table's own rows."""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import numpy as np
from numpy.typing import NDArray

from fedq.contract import Weights
from fedq.errors import FedqError
from fedq.names import name_key
from fedq.tables.table import Row
from fedq.tasks.network import Floats, Network
from fedq.tasks.schema import Schema
from fedq.tasks.sources import Source, read_source

_Columns = dict[str, NDArray[Any]]

_FORMULA = re.compile(r"\s*[=+@-]")
_SIGN_OR_NUMBER = re.compile(r"\s*([+-]+|[+-][\d.,]+([eE][+-]?\d+)?)\s*")


@dataclass(frozen=True)
class Predictions:
    columns: _Columns
    # For each row of the file, whether it is an empty line. `columns` leaves those out.
    empty_lines: NDArray[np.bool_]

    def write_csv(self, file: TextIO) -> None:
        """Empty lines are written too, so that whatever reads both files finds the same rows."""
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(map(_cell, self.columns))
        rows = zip(*(map(_cell, each.tolist()) for each in self.columns.values()), strict=True)
        writer.writerows(() if empty else next(rows) for empty in self.empty_lines)


def predict(schema: Schema, weights: Weights, path: Path | str, keep: Sequence[str]) -> Predictions:
    source = read_source(path)
    for column in schema.features:
        column.check_coding(source.table)
    network = Network(weights, schema.link)
    outputs = _outputs(schema, network, network.scores(schema.inputs(source)).astype(np.float64))
    kept = _kept(source, keep)
    if clash := set(map(name_key, outputs)).intersection(map(name_key, kept)):
        raise FedqError(
            f"The column `{min(clash)}` cannot be kept, since the output has one of that name.",
            f"Rename it in {source.table.path}.",
        )
    layout = source.table.layout
    filled = layout[layout != Row.EMPTY_LINE] == Row.FILLED
    columns = {name: _spread(values, filled) for name, values in (kept | outputs).items()}
    return Predictions(columns, layout == Row.EMPTY_LINE)


def _kept(source: Source, names: Sequence[str]) -> _Columns:
    ids = {"IID": np.array(source.cohort.ids)} if source.genotypes else {}
    return {name: np.array(source.table.verbatim(name), object) for name in names} | ids


def _outputs(schema: Schema, network: Network, scores: Floats) -> _Columns:
    target = schema.target
    if target.levels is None:
        return {"prediction": scores[:, 0] * target.scale + target.center}
    chances = network.activate(scores)
    if schema.link == "logistic":
        return {"prediction": _labels(schema, (scores[:, 0] > 0) * 1), "probability": chances[:, 0]}
    by_label = {f"probability_{name}": chances[:, i] for i, name in enumerate(target.levels)}
    return {"prediction": _labels(schema, scores.argmax(axis=1)), **by_label}


def _labels(schema: Schema, classes: NDArray[np.intp]) -> NDArray[Any]:
    """Whole numbers as integers, so that predictions compare equal to a column of them."""
    named, levels = schema.labels, schema.target.levels or ()
    if not all(label.removeprefix("-").isdecimal() and len(label) < 16 for label in named):
        return np.array(levels)[classes]
    other = levels[len(named) :] if classes.max() == len(named) else ()
    return np.array([*map(int, named), *other], object if other else int)[classes]


def _spread(values: NDArray[Any], filled: NDArray[np.bool_]) -> NDArray[Any]:
    if filled.all():
        return values
    spread = np.full(len(filled), np.nan if values.dtype.kind == "f" else None)
    spread[filled] = values
    return spread


def _cell(value: object) -> object:
    """A spreadsheet must not run a label or a kept cell as a formula."""
    if isinstance(value, str) and _FORMULA.match(value) and not _SIGN_OR_NUMBER.fullmatch(value):
        return f"'{value}"
    return value if value == value else None  # NaN, in a row of empty cells.
