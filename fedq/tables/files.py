"""From a file to a table: its format, its separator, and the row that is its header."""

import csv
import gzip
import io
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from fedq.errors import FedqError, MissingExtraError
from fedq.names import name_key
from fedq.tables.table import Table

MAX_TABLE_BYTES = 4 << 30
MAX_COLUMNS = 20_000
HEAD_ROWS = 60

_SEPARATORS = "\t;|,"
_NUMBER = re.compile(r"[+-]?[\d.,]*\d([eE][+-]?\d+)?")
_TOTAL = re.compile(r"\s*((grand |sub)?totals?|sum|summe|gesamt|mean)\W*", re.IGNORECASE)


def read_table(path: Path | str) -> Table:
    """Read CSV, TSV (either one gzipped), Parquet or xlsx. The contents decide, not the name."""
    path = Path(path)
    data = _read_bytes(path)
    if data.startswith(b"PAR1") and data.endswith(b"PAR1"):
        return _read_parquet(path, data)
    if data.startswith(b"PK\x03\x04"):
        return _read_workbook(path, data)
    return _read_text(path, data)


def _read_bytes(path: Path) -> bytes:
    try:
        _check_size(path, path.stat().st_size)
        data = path.read_bytes()
        if data.startswith(b"\x1f\x8b"):
            packed, unpacked = gzip.GzipFile(fileobj=io.BytesIO(data)), io.BytesIO()
            while unpacked.write(packed.read(1 << 20)):
                _check_size(path, unpacked.tell())
            return unpacked.getvalue()
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise FedqError(f"{path} is a damaged gzip file.", "Copy or export it again.") from None
    except OSError as error:
        raise FedqError(f"Cannot read {path}: {error.strerror}.") from None
    return data


def _check_size(path: Path, size_bytes: int, columns: int = 0) -> None:
    if size_bytes > MAX_TABLE_BYTES or columns > MAX_COLUMNS:
        raise FedqError(
            f"{path} is over the limit of {MAX_TABLE_BYTES >> 30} GiB unpacked, "
            f"or of {MAX_COLUMNS:,} columns.",
            "Export only the columns that the job needs.",
        )


def _read_parquet(path: Path, data: bytes) -> Table:
    try:
        scan = pl.scan_parquet(io.BytesIO(data))
        schema = scan.collect_schema()
        _check_size(path, 8 * len(schema) * scan.select(pl.len()).collect().item(), len(schema))
        frame = scan.collect()
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError):
        raise FedqError(f"{path} is a damaged Parquet file.", "Export it again.") from None
    for name, kind in schema.items():
        if kind.is_nested() or kind in (pl.Binary, pl.Duration):
            raise FedqError(
                f"{path}: column `{name}` holds {kind}, not numbers or text.",
                "Export the table without it.",
            )
    # pandas stores its row labels under this name.
    header = ["" if name.startswith("__index_level_") else name for name in schema]
    return _assemble(path, header, frame, first_row=1)


def _read_workbook(path: Path, data: bytes) -> Table:
    try:
        import fastexcel
    except ImportError:
        raise MissingExtraError.naming("excel", f"Reading {path}") from None
    try:
        _check_size(
            path, sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(data)).filelist)
        )
        book = fastexcel.read_excel(data)
        sheets = {name: _load_sheet(book, name) for name in book.sheet_names}
    except (zipfile.BadZipFile, fastexcel.FastExcelError):
        raise FedqError(f"{path} is not an xlsx workbook.", "Save it as xlsx or CSV.") from None
    tables = {name: sheet for name, sheet in sheets.items() if min(sheet.shape) > 1} or sheets
    if len(tables) > 1:
        raise FedqError(
            f"{path} has several sheets that hold tables: {', '.join(tables)}.",
            "Save the one that you mean as a file of its own.",
        )
    [frame] = tables.values()
    head = [[(cell or "").strip() for cell in row] for row in frame.head(HEAD_ROWS).rows()]
    at = _find_header(path, head, frame.width)
    return _assemble(path, head[at], frame.slice(at + 1), first_row=at + 2)


def _load_sheet(book: Any, name: str) -> pl.DataFrame:
    """Cells as text. The library's own text rounds numbers, so those are read a second time."""
    text, numbers = (
        pl.DataFrame(book.load_sheet(name, header_row=None, skip_rows=0, dtypes=kind))
        for kind in ("string", "float")
    )
    return pl.DataFrame(
        exact.cast(pl.String).str.strip_suffix(".0").zip_with(_was_rounded(shown, exact), shown)
        for shown, exact in zip(text, numbers, strict=True)
    )


def _was_rounded(shown: pl.Series, exact: pl.Series) -> pl.Series:
    return (shown.cast(pl.Float64, strict=False) != exact).fill_null(False)


def _read_text(path: Path, data: bytes) -> Table:
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError:
        raise FedqError(
            f"{path} is not UTF-8 text.", 'Save it as "CSV UTF-8", xlsx or Parquet.'
        ) from None
    lines = [line[0] for line in islice(re.finditer(r".*\n|.+", text), HEAD_ROWS)]
    separator, width = _find_separator(lines)
    if separator == " ":
        separator, text = "\t", re.sub(" +", "\t", re.sub(r"(?m)^ +| +$", "", text))
    head = [
        [cell.strip() for cell in row] for row in islice(_rows(path, text, separator), HEAD_ROWS)
    ]
    at = _find_header(path, head, width)
    _check_size(path, 0, width)
    frame = _read_plain_body(text, separator, at, width)
    if frame is None:
        frame = _read_any_body(path, text, separator, at, width)
    return _assemble(path, head[at], frame, first_row=at + 2)


def _rows(path: Path, text: str, separator: str) -> Iterator[list[str]]:
    lines = (line[0] for line in re.finditer(r".*\n|.+", text))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        yield from reader
    except csv.Error:
        raise FedqError(
            f"{path}, line {reader.line_num}: a cell is over 128 KiB long.",
            "Look above it for a quotation mark that is never closed.",
        ) from None


def _find_separator(lines: list[str]) -> tuple[str, int]:
    """The separator under which most rows are equally wide, and that width."""
    bare = [line for line in re.sub(r'"[^"]*"', "x", "".join(lines)).split("\n") if line.strip()]
    best = (0, ",", 1)
    for separator in _SEPARATORS:
        widths = Counter(line.count(separator) + 1 for line in bare)
        alone = widths.pop(1, 0)
        for width, rows in widths.items():
            if rows > best[0] and (rows > 1 or rows >= alone):
                best = (rows, separator, width)
    spaced = {len(line.split()) for line in bare}
    if not best[0] and len(spaced) == 1 and len(bare) > 1 and max(spaced) > 1:
        return " ", max(spaced)
    return best[1:]


def _find_header(path: Path, head: Sequence[Sequence[str]], width: int) -> int:
    """The first row that names every column in use. The first may be nameless row labels."""
    used = sorted({i for row in head if len(row) == width for i, cell in enumerate(row) if cell})
    if not used:
        raise FedqError(f"{path} is empty.")
    for at, row in enumerate(head):
        if len(row) > used[-1] and not any(row[width:]) and all(row[i] for i in used[1:] or used):
            if all(_NUMBER.fullmatch(row[i]) for i in used if row[i]):
                break
            return at
    raise FedqError(
        f"{path} has no header: none of its first rows gives every column a name.",
        "Put the columns' names in the first row.",
    )


def _read_plain_body(text: str, separator: str, at: int, width: int) -> pl.DataFrame | None:
    """The fast path, for whole rows with no separator, line break or quote inside a cell."""
    *above, body = text.rstrip("\n").split("\n", at + 1)
    if len(above) <= at or any(line.count('"') % 2 for line in above):
        return None
    # Polars pads a short row and trims a long one without a word, so each is measured first.
    data, rows = body.encode(), body.count("\n") + 1
    pattern = f"{separator * (width - 1)}\n".encode()
    skeleton = data.translate(None, bytes(set(range(256)) - set(pattern))) + b"\n"
    even = skeleton.count(pattern) == rows and len(skeleton) == rows * width
    if not even or (width == 1 and "\n\n" in f"\n{body}"):
        return None
    try:
        frame = pl.read_csv(data, has_header=False, separator=separator, schema=_text_schema(width))
    except pl.exceptions.PolarsError:
        return None
    tricky = pl.all().str.contains_any([separator, '"']).any()
    whole = frame.height == rows and not ('"' in body and frame.select(tricky).to_numpy().any())
    return frame if whole else None


def _read_any_body(path: Path, text: str, separator: str, at: int, width: int) -> pl.DataFrame:
    rows = enumerate(islice(_rows(path, text, separator), at + 1, None), at + 2)
    parts = [pl.DataFrame(schema=_text_schema(width))]
    while batch := list(islice(rows, 1 + 1_000_000 // width)):
        for number, row in batch:
            if len(row) != width:
                if "".join(row[width:] if len(row) > width else row).strip():
                    raise FedqError(
                        f"{path}, row {number} has {len(row)} cells, but the table has {width}.",
                        "Remove notes and totals, and quote any cell that holds the separator.",
                    )
                row[:] = (row + [""] * width)[:width]
            elif any(cell.count(separator) >= width - 1 for cell in row if "\n" in cell):
                raise FedqError(
                    f"{path}, row {number}: a quoted cell runs on over other rows.",
                    "Close its quotation mark.",
                )
        columns = list(zip(*(row for _, row in batch), strict=True))
        parts.append(pl.DataFrame(columns, schema=_text_schema(width), orient="col"))
    return pl.concat(parts)


def _text_schema(width: int) -> dict[str, type[pl.String]]:
    return {str(index): pl.String for index in range(width)}


def _assemble(path: Path, header: Sequence[str], frame: pl.DataFrame, first_row: int) -> Table:
    named = [(name.strip(), series) for name, series in zip(header, frame, strict=False) if name]
    for key, count in Counter(name_key(name) for name, _ in named).items():
        if count > 1:
            # Quoting the name could quote a patient, if the header is missing.
            places = [str(i + 1) for i, name in enumerate(header) if name_key(name) == key]
            raise FedqError(
                f"{path}: columns {' and '.join(places[:2])} have the same name.",
                "Give each column a name of its own in the header row.",
            )
    frame = pl.DataFrame([series.alias(name) for name, series in named])
    blank = np.ones(frame.height, bool)
    for series in frame:
        if blank.any():
            blank &= (series.cast(pl.String).str.strip_chars() == "").fill_null(True).to_numpy()
    if blank.all():
        raise FedqError(f"{path} has no rows below its header.")
    frame, numbers = frame.filter(~blank), first_row + np.flatnonzero(~blank)
    _refuse_totals(path, frame, numbers[-1])
    return Table(path, frame, numbers)


def _refuse_totals(path: Path, frame: pl.DataFrame, last_row: int) -> None:
    """Its word stands in the first column, or in the first that holds text."""
    cells = [(series, cell) for series, cell in zip(frame, frame.row(-1), strict=True) if cell]
    words = ((s, c) for s, c in cells if isinstance(c, str) and not _NUMBER.fullmatch(c))
    for series, cell in islice(words, 1):
        if frame.height > 2 and _TOTAL.fullmatch(cell) and (series == cell).sum() == 1:
            raise FedqError(f"{path}, row {last_row} looks like a row of totals.", "Remove it.")
