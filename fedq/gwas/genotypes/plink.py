"""PLINK's files: bed, bim and fam; pgen, pvar and psam."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import polars as pl

from fedq.errors import FedqError, MissingExtraError
from fedq.gwas.genotypes.blocks import Block, Calls, Dosages, read_rows
from fedq.gwas.variants import Rows

BED_MAGIC = b"\x6c\x1b\x01"
_EXPORT_AGAIN = "The files of a set must come whole from one export. Copy or export them again."
_MALE = {"1": True, "M": True, "MALE": True, "2": False, "F": False, "FEMALE": False}

Reader = tuple[int, Callable[[Rows], Block]]


def open_bed(path: Path, people: int) -> Reader:
    with path.open("rb") as file:
        if file.read(len(BED_MAGIC)) != BED_MAGIC:
            raise FedqError(
                f"{path} is not a variant-major PLINK bed file.",
                "Write it again with `plink --make-bed`.",
            )
    width = -(-people // 4)
    count, spare = divmod(path.stat().st_size - len(BED_MAGIC), width)
    # A last byte's unused bits are zeros. If they vary, they are people whom the .fam file lacks.
    last = read_rows(path, len(BED_MAGIC), width, np.arange(min(count, 100)))[:, -1]
    if spare or (people % 4 and np.unique(last >> 2 * (people % 4)).size > 1):
        raise FedqError(f"The size of {path} does not fit {people:,} people.", _EXPORT_AGAIN)
    return count, lambda rows: Calls(read_rows(path, len(BED_MAGIC), width, rows), people)


def open_pgen(path: Path, listed: Path, people: int) -> Reader:
    try:
        import pgenlib
    except ModuleNotFoundError:
        raise MissingExtraError.naming("genotypes", "Reading a pgen file") from None
    unreadable = FedqError(
        f"{path} is damaged, or does not match its lists of people and variants.", _EXPORT_AGAIN
    )
    commas = pl.col("effect").str.count_matches(",", literal=True)
    alternatives = _collect(_variant_lines(listed).select(commas + 1), listed).to_series()
    # Each record's first row, as a record with two alternative alleles takes two rows.
    starts = np.concatenate([[0], alternatives.cum_sum().to_numpy()]).astype(np.int64)
    split = starts[-1] != len(alternatives)
    try:
        offsets = (starts + np.arange(len(starts))).astype(np.uintp) if split else None
        reader = pgenlib.PgenReader(
            bytes(path), people, len(alternatives), allele_idx_offsets=offsets
        )
    except RuntimeError:
        raise unreadable from None

    def read(rows: Rows) -> Block:
        records = np.searchsorted(starts, rows, side="right") - 1
        values, calls = np.empty((len(rows), people)), np.empty(people, np.int8)
        try:
            for out, row, record in zip(values, rows, records, strict=True):
                if starts[record + 1] - starts[record] == 1:
                    reader.read_dosages(record, out)
                else:
                    reader.read(record, calls, row - starts[record] + 1)
                    out[:] = calls
        except RuntimeError:
            raise unreadable from None
        values[values < 0] = np.nan
        return Dosages(values)

    return int(starts[-1]), read


def read_people(path: Path) -> pl.DataFrame:
    lines, names = _lines(path)
    names = names or ["FID", "IID", "PAT", "MAT", "SEX"]
    if "IID" not in names:
        raise FedqError(f"{path} has no IID column.")
    fields = _fields(lines, names, FID="family", IID="id", SEX="male")
    people = _collect(fields.with_columns(is_male(pl.col("male"))), path)
    _require(people, "id", path, "has no sample ID")
    return people.drop("line")


def is_male(sex: pl.Expr) -> pl.Expr:
    return sex.str.to_uppercase().replace_strict(_MALE, default=None, return_dtype=pl.Boolean)


def read_variants(path: Path) -> pl.DataFrame:
    lines = _variant_lines(path).with_columns(
        # Through a float, because R writes 100000 as 1e+05.
        pl.col("position").cast(pl.Float64, strict=False).cast(pl.Int64, strict=False),
        pl.col("effect").str.split(","),
    )
    repetitive = pl.col("chromosome", "other", "effect").cast(pl.Categorical)
    table = _collect(lines.explode("effect").with_columns(repetitive), path)
    _require(table, "position", path, "has no number for its position")
    _require(table, "other", path, "lacks an allele")
    return table.drop("line").with_columns(pl.col("position").replace(0, None))


def _variant_lines(path: Path) -> pl.LazyFrame:
    lines, names = _lines(path)
    if not names:
        first = _collect(lines.head(1), path)["text"].item().split()
        names = ["CHROM", "ID", *["CM"] * (len(first) > 5), "POS", "ALT", "REF"]
    wanted = {"CHROM": "chromosome", "POS": "position", "ID": "name"}
    return _fields(lines, names, **wanted, REF="other", ALT="effect")


def _lines(path: Path) -> tuple[pl.LazyFrame, list[str]]:
    """The numbered lines of data, and the names in the header if there is one."""
    text = pl.col("text")
    lines = (
        pl.scan_lines(path, name="text", row_index_name="line", row_index_offset=1, glob=False)
        .with_columns(text.str.strip_chars("\ufeff \t\r"))
        .filter(text != "", ~text.str.starts_with("##"))
    )
    first = _collect(lines.head(1), path)["text"][0]
    names = first.removeprefix("#").upper().split()
    # Taken for a person, a header would give everyone the next one's genotypes.
    if not first.startswith("#") and "IID" not in names[:2]:
        return lines, []
    return lines.slice(1).filter(~text.str.starts_with("#")), names


def _fields(lines: pl.LazyFrame, names: list[str], **wanted: str) -> pl.LazyFrame:
    """PLINK parts fields by any run of spaces and tabs."""
    last = max((names.index(name) for name in wanted if name in names), default=0)
    parts = pl.col("text").str.replace_all(r"[ \t]{2,}| ", "\t").str.split_exact("\t", last)
    return lines.with_columns(parts).select(
        "line",
        **{
            ours: pl.col("text").struct[names.index(theirs)]
            if theirs in names
            else pl.lit(None, pl.String)
            for theirs, ours in wanted.items()
        },
    )


def _collect(lines: pl.LazyFrame, path: Path) -> pl.DataFrame:
    try:
        table = lines.collect(engine="streaming")
    except pl.exceptions.PolarsError:
        raise FedqError(f"{path} is not UTF-8 text.", _EXPORT_AGAIN) from None
    if table.is_empty():
        raise FedqError(f"{path} is empty.", _EXPORT_AGAIN)
    return table


def _require(table: pl.DataFrame, column: str, path: Path, fault: str) -> None:
    if table[column].has_nulls():
        line = table.filter(pl.col(column).is_null())["line"][0]
        raise FedqError(
            f"{path}, line {line}, {fault}.", "PLINK parts a line's fields by tabs or spaces."
        )
