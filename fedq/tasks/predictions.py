"""A model applied to a table."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import structlog
from numpy.typing import NDArray

from fedq.contract import Weights
from fedq.errors import FedqError
from fedq.logs import ensure_logs
from fedq.names import name_key
from fedq.tables import Table
from fedq.tasks.network import Floats, Network
from fedq.tasks.schema import Schema
from fedq.tasks.sources import Source, read_source

_Columns = dict[str, NDArray[Any]]

log = structlog.get_logger()
_FORMULA = re.compile(r"\s*[=+@-]")
_SIGN_OR_NUMBER = re.compile(r"\s*([+-]+|[+-][\d.,]+([eE][+-]?\d+)?)\s*")


def write_csv(columns: _Columns, file: TextIO) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(map(_cell, columns))
    writer.writerows(zip(*(map(_cell, each.tolist()) for each in columns.values()), strict=True))


def predict(schema: Schema, weights: Weights, path: Path | str, keep: Sequence[str]) -> _Columns:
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
    _tell_of_gaps(schema, source.table, joinable=bool(kept))
    return kept | outputs


def _tell_of_gaps(schema: Schema, table: Table, *, joinable: bool) -> None:
    ensure_logs()
    for column in schema.features:
        if rows := column.count_unknown(table):
            log.warning(
                "levels that the model lacks count as missing", column=column.name, rows=rows
            )
    if not joinable and (np.diff(table.row_numbers) > 1).any():
        log.warning("blank rows get no prediction; to match rows up, keep an ID column")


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


def _cell(value: object) -> object:
    """A spreadsheet must not run a label or a kept cell as a formula."""
    if isinstance(value, str) and _FORMULA.match(value) and not _SIGN_OR_NUMBER.fullmatch(value):
        return f"'{value}"
    return value
