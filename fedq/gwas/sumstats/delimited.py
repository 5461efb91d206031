"""A text table read in blocks, so that memory follows the columns kept and not the file."""

import csv
import gzip
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from io import BufferedIOBase
from itertools import islice
from pathlib import Path

import numpy as np
import polars as pl

from fedq.errors import FedqError

BLOCK_BYTES = 4 << 20
MAX_LINE_BYTES = 1 << 20
MAX_COLUMNS = 1000
# Lines of titles and comments above the header, apart from a VCF's, which start with ##.
MAX_TITLE_LINES = 200
MAX_PREAMBLE_LINES = 100_000
SAMPLE_ROWS = 1000
# A line with this many familiar headings ends the search for the header.
CONVINCING = 5
SEPARATORS = "\t,;| "  # A space stands for any run of spaces and tabs.
MISSING = ["NA", "#NA", "nan", "NaN", "."]


@dataclass(frozen=True)
class Header:
    headings: list[str]
    separator: str
    line: int
    # The first rows' fields.
    sample: list[list[str]]


@contextmanager
def _opened(path: Path) -> Iterator[BufferedIOBase]:
    try:
        with path.open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise FedqError(f"{path} is a damaged or unfinished gzip file.", "Copy it again.") from None
    except OSError as error:
        raise FedqError(f"Cannot read {path}: {error.strerror}.") from None


def _line(file: BufferedIOBase, path: Path) -> bytes:
    line = file.readline(MAX_LINE_BYTES + 1)
    if len(line) > MAX_LINE_BYTES:
        raise FedqError(f"{path} has a line over the limit of {MAX_LINE_BYTES >> 20} MiB.")
    return line


def _split(line: str, separator: str) -> list[str]:
    if separator == " ":
        return [field.strip('"') for field in line.split()]
    try:
        return [field.strip() for field in next(csv.reader([line], delimiter=separator), [])]
    except csv.Error:
        return []


def find_header(path: Path, familiarity: Callable[[Sequence[str]], int]) -> Header:
    """The line near the top, and the separator, that give the most familiar headings."""
    with _opened(path) as file:
        raw = islice(iter(lambda: _line(file, path), b""), MAX_PREAMBLE_LINES)
        numbered = ((at, line) for at, line in enumerate(raw, 1) if not line.startswith(b"##"))
        top = list(islice(numbered, MAX_TITLE_LINES + SAMPLE_ROWS))
    lines = [line.decode("utf-8-sig", "replace").rstrip("\r\n") for _, line in top]
    if any("\0" in line or "\r" in line for line in lines[:5]):
        raise FedqError(
            f"{path} is not UTF-8 text with LF or CRLF line ends.",
            "Save it as that, plain or gzip. Spreadsheets, UTF-16, zip and zstd are not read.",
        )
    best, header = (0, False), None
    for at, line in enumerate(lines[:MAX_TITLE_LINES]):
        if best >= (CONVINCING, True):
            break
        for separator in SEPARATORS:
            headings = _split(line, separator)[: MAX_COLUMNS + 1]
            if (familiar := familiarity(headings)) and (familiar, True) > best:
                rows = (_split(row, separator) for row in lines[at + 1 : at + 1 + SAMPLE_ROWS])
                sample = [row for row in rows if any(row)]
                if (score := (familiar, any(len(r) == len(headings) for r in sample))) > best:
                    best, header = score, Header(headings, separator, top[at][0], sample)
    if header is None:
        raise FedqError(
            f"{path} has no header that names summary statistics.",
            "It needs a line of headings such as: SNP CHR BP A1 A2 BETA SE",
        )
    if len(header.headings) > MAX_COLUMNS:
        raise FedqError(f"{path} has over {MAX_COLUMNS} columns.")
    return header


def read_blocks(
    path: Path, header: Header, types: Mapping[int, pl.DataType]
) -> Iterator[pl.DataFrame]:
    """The columns of `types`, each named by its index, with `line` and `ragged`.

    A block's columns have those types if all its rows are regular. Otherwise they are text.
    """
    with _opened(path) as file:
        for _ in range(header.line):
            _line(file, path)
        start = header.line + 1
        while block := file.read(BLOCK_BYTES) + _line(file, path):
            block = block if block.endswith(b"\n") else block + b"\n"
            lines = _count(block, "\n")
            separators = lines * (len(header.headings) - 1)
            regular = _count(block, header.separator) == separators
            if not regular and header.separator == " ":
                block = _squeeze(block)
                regular = _count(block, " ") == separators
            regular = regular and not _padded(block, header.separator.encode())
            table = _parse_regular(block, header, types) if regular else None
            if table is None or table.height != lines:
                table = _parse_irregular(block, header, types)
            yield table.with_row_index("line", start).drop_nulls("ragged")
            start += lines


def _count(block: bytes, character: str) -> int:
    data, step = np.frombuffer(block, np.uint8), 1 << 18
    parts = (data[at : at + step] == ord(character) for at in range(0, data.size, step))
    return sum(int(np.count_nonzero(part)) for part in parts)


def _padded(block: bytes, separator: bytes) -> bool:
    if separator == b" " or b" " not in block:
        return False
    return separator + b" " in block or b" " + separator in block


def _squeeze(block: bytes) -> bytes:
    """Leaves one space between fields, and none at either end of a line."""
    data = np.frombuffer(block.translate(bytes.maketrans(b"\t\r", b"  ")), np.uint8)
    squeezed: bytes = data[(data != 32) | np.append(False, data[:-1] > 32)].tobytes()
    return squeezed.replace(b" \n", b"\n")


def _parse_regular(
    block: bytes, header: Header, types: Mapping[int, pl.DataType]
) -> pl.DataFrame | None:
    schema = {str(at): types.get(at, pl.String()) for at in range(len(header.headings))}
    try:
        table = pl.scan_csv(
            block, has_header=False, separator=header.separator, schema=schema, null_values=MISSING
        )
        found = table.select(map(str, types)).collect()
    except pl.exceptions.PolarsError:
        return None
    return found.with_columns(ragged=pl.when(pl.any_horizontal(pl.all().is_not_null())).then(False))


def _parse_irregular(
    block: bytes, header: Header, types: Mapping[int, pl.DataType]
) -> pl.DataFrame:
    """`ragged` is null for empty rows and comments."""
    separator, line = header.separator, pl.col("text").str.strip_suffix("\r")
    lines = pl.Series("text", [block[:-1].decode(errors="replace")]).str.split("\n").explode()
    field = rf'(?:"[^"]*"|[^{separator}])*[{separator}]'
    fields = (
        (line + separator).str.extract_all(field) if b'"' in block else line.str.split(separator)
    )
    table = lines.to_frame().select(fields=fields, empty=line.str.contains(r'^[\s,;|"]*$|^#'))
    width, cells = len(header.headings), pl.col("fields").list
    spare = cells.slice(width).list.join("").str.strip_chars(separator + " ")
    texts = (
        cells.get(at, null_on_oob=True).str.strip_chars(separator + '" ').alias(str(at))
        for at in types
    )
    return table.select(
        *(text.replace([*MISSING, ""], None) for text in texts),
        ragged=pl.when(~pl.col("empty")).then((cells.len() < width) | (spare != "")),
    )
