"""Reading results.tsv for a report: three narrow columns of every row, and the top hits whole."""

from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fedq.errors import FedqError

MOST_HITS = 20
# A hit stands for every weaker variant within this distance.
LOCUS_BASES = 500_000
_CANDIDATES = 200_000
_COLUMNS = {
    "chromosome": pl.UInt8,
    "base_pair_location": pl.UInt32,
    "neg_log_10_p_value": pl.Float32,
}


@dataclass(frozen=True)
class Variants:
    """In the file's order. An unknown chromosome is 0, and a score without a p-value is NaN."""

    chromosomes: NDArray[np.uint8]
    positions: NDArray[np.uint32]
    scores: NDArray[np.float32]
    # The strongest variant of each locus, strongest first: its row's number, and its cells.
    hits: dict[int, dict[str, str]]

    @property
    def count(self) -> int:
        """Without blank lines."""
        return int(np.count_nonzero((self.chromosomes > 0) | ~np.isnan(self.scores)))


def read_variants(path: Path) -> Variants:
    try:
        chromosomes, positions, scores = _columns(path)
        hits = _cells(path, _leads(chromosomes, positions, scores))
    except pl.exceptions.PolarsError as error:
        raise FedqError(
            f"{path} is not a GWAS result: {str(error).splitlines()[0][:200]}",
            "Use the file exactly as fedq wrote it.",
        ) from None
    return Variants(chromosomes, positions, scores, hits)


def _columns(path: Path) -> list[NDArray[Any]]:
    scan = pl.scan_csv(
        path,
        separator="\t",
        quote_char=None,  # So that a row is a line.
        null_values="NA",
        infer_schema=False,
        schema_overrides=_COLUMNS,
        glob=False,
    )
    chromosome, position, score = map(pl.col, _COLUMNS)
    narrow = scan.select(chromosome.fill_null(0), position.fill_null(0), score.clip(0, 1e30))
    return [column.to_numpy() for column in narrow.collect(engine="streaming")]


def _leads(
    chromosomes: NDArray[np.uint8], positions: NDArray[np.uint32], scores: NDArray[np.float32]
) -> list[int]:
    rows = np.argpartition(-scores, min(_CANDIDATES, len(scores) - 1))[:_CANDIDATES]
    rows = rows[~np.isnan(scores[rows])]
    rows = rows[np.lexsort((rows, -scores[rows]))]
    leads: list[int] = []
    while len(rows) and len(leads) < MOST_HITS:
        lead, rows = int(rows[0]), rows[1:]
        leads.append(lead)
        if chromosomes[lead]:
            far = abs(positions[rows].astype(int) - int(positions[lead])) > LOCUS_BASES
            rows = rows[far | (chromosomes[rows] != chromosomes[lead])]
    return leads


def _cells(path: Path, rows: list[int]) -> dict[int, dict[str, str]]:
    with path.open("rb") as file:
        lines, passed = [file.readline()], 0
        for row in sorted(rows):
            lines += islice(file, row - passed, row - passed + 1)
            passed = row + 1
    table = pl.read_csv(b"".join(lines), separator="\t", infer_schema=False).fill_null("NA")
    found = dict(zip(sorted(rows), table.to_dicts(), strict=False))
    return {row: found[row] for row in rows if row in found}
