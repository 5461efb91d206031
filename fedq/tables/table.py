"""A table's cells, as text or as numbers. Errors name the row and the column, never the value."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fedq.errors import FedqError
from fedq.names import name_key

MISSING = ("", "?", ".", "na", "n/a", "#n/a", "<na>", "nan", "null")
TRUTH = {"yes": 1.0, "true": 1.0, "no": 0.0, "false": 0.0}
MAX_MAGNITUDE = 1e300

_GROUP = " \u00a0\u202f'’"
_NUMBER = r"^[+-]?(\d+|[1-9]\d{{0,2}}([{group}]\d{{3}})+)?([{mark}]\d*)?([eE][+-]?\d+)?$"
_OTHER_MARK = {".": ",", ",": "."}


@dataclass(frozen=True)
class Cells:
    """One column. A cell is a number, text, or missing; yes and true are 1, no and false 0."""

    numbers: NDArray[np.float64]  # NaN unless the cell is a number.
    is_text: NDArray[np.bool_]


class Table:
    """Columns are found by name in any letter case. `names` has the file's own spellings."""

    def __init__(self, path: Path, frame: pl.DataFrame, row_numbers: NDArray[np.int64]) -> None:
        self.path = path
        self.names = tuple(frame.columns)
        self.rows = frame.height
        # As a spreadsheet would number them, with titles and blank rows counted.
        self.row_numbers = row_numbers
        self._frame = frame
        self._by_key = {name_key(name): name for name in self.names}
        self._cells: dict[str, Cells] = {}

    def __contains__(self, name: str) -> bool:
        return name_key(name) in self._by_key

    def take(self, rows: NDArray[np.int64]) -> "Table":
        return Table(self.path, self._frame[rows], self.row_numbers[rows])

    def where(self, name: str, rows: NDArray[np.bool_]) -> str:
        """The place of the first of `rows`, for an error."""
        return f"{self.path}, row {self.row_numbers[rows.argmax()]}, column `{name}`"

    def text(self, name: str) -> list[str | None]:
        """Trimmed cells, in which 007 keeps its zeros. Missing ones are None."""
        return _tidy(self._series(name)).to_list()

    def verbatim(self, name: str) -> list[str]:
        return self._series(name).cast(pl.String).fill_null("").to_list()

    def distinct(self, name: str) -> tuple[list[str], NDArray[np.int64]]:
        """The column's different cells, and each row's index among them; -1 where missing."""
        cells = _tidy(self._series(name))
        codes = (cells.rank("dense").cast(pl.Int64) - 1).fill_null(-1).to_numpy()
        return cells.drop_nulls().unique().sort().to_list(), codes

    def numbers(self, name: str) -> NDArray[np.float64]:
        """NaN where missing. Text is an error."""
        cells = self.cells(name)
        if cells.is_text.any():
            raise FedqError(
                f"{self.where(name, cells.is_text)}: expected a number but found text.",
                "Write a plain number without a unit, or leave the cell empty.",
            )
        return cells.numbers

    def cells(self, name: str) -> Cells:
        if name not in self._cells:
            cells = self._parse(self._series(name))
            if (huge := np.abs(cells.numbers) > MAX_MAGNITUDE).any():
                raise FedqError(
                    f"{self.where(name, huge)}: the number is infinite or beyond ±1e300.",
                    "Correct it, or leave the cell empty.",
                )
            self._cells[name] = cells
        return self._cells[name]

    def count_figures(self, name: str) -> int:
        """How many cells are numbers, apart from those that are so only as yes or no."""
        numbers = self.cells(name).numbers
        count = int((~np.isnan(numbers)).sum())
        if ((numbers == 0) | (numbers == 1)).sum() > count / 2:
            count -= int(_tidy(self._series(name)).str.to_lowercase().is_in(list(TRUTH)).sum())
        return count

    def _series(self, name: str) -> pl.Series:
        if name not in self:
            shown = ", ".join(self.names[:20]) + (", ..." if len(self.names) > 20 else "")
            raise FedqError(f"{self.path} has no column `{name}`.", f"Its columns are: {shown}.")
        return self._frame.get_column(self._by_key[name_key(name)])

    def _parse(self, series: pl.Series) -> Cells:
        if series.dtype.is_numeric() or series.dtype == pl.Boolean:
            return Cells(series.cast(pl.Float64).to_numpy(), np.zeros(self.rows, bool))
        if (plain := self._read_plainly(series.cast(pl.String))) is not None:
            return Cells(plain.to_numpy(), np.zeros(self.rows, bool))
        text = _tidy(series)
        truth = text.str.to_lowercase().replace_strict(TRUTH, default=None)
        numbers = self._choose_reading(text).fill_null(truth)
        return Cells(numbers.to_numpy(), (numbers.is_null() & text.is_not_null()).to_numpy())

    def _read_plainly(self, text: pl.Series) -> pl.Series | None:
        """The fast path, for bare numbers whose decimal mark is beyond doubt."""
        marked = text
        if self._has_commas:
            certain = text.str.contains(r",(\d\d?|\d{4,})$|^-?0,").any()
            if text.str.contains_any(["."] if certain else [".", ","]).any():
                return None
            marked = text.str.replace(",", ".", literal=True)
        plain = marked.cast(pl.Float64, strict=False)
        odd = plain.null_count() > text.null_count()
        return None if odd and _tidy(text.filter(plain.is_null())).count() else plain

    def _choose_reading(self, text: pl.Series) -> pl.Series:
        """Whether 1,234 is over a thousand: the column's other cells say, or else the file's."""
        point = _read_numbers(text, ".")
        if not self._has_commas:
            return point
        comma = _read_numbers(text, ",")
        if point.null_count() != comma.null_count():
            return min(point, comma, key=pl.Series.null_count)
        if point.equals(comma):
            return point
        if len(self._decimal_marks) == 1:
            return point if "." in self._decimal_marks else comma
        if not self._decimal_marks and not text.str.contains(",", literal=True).any():
            return point
        raise FedqError(
            f"{self.where(text.name, point.ne_missing(comma).to_numpy())}: cannot tell a decimal "
            "mark from a thousands separator.",
            "Save the table with decimal points and without thousands separators.",
        )

    @cached_property
    def _has_commas(self) -> bool:
        found = self._frame.select(pl.col(pl.String).str.contains(r"\d,\d|^\s*[+-]?,\d").any())
        return bool(found.to_numpy().any())

    @cached_property
    def _decimal_marks(self) -> set[str]:
        """The marks of those columns that can be read in only one way."""
        marks = set()
        for series in self._frame.select(pl.col(pl.String)):
            text = _tidy(series)
            whole = [m for m in ".," if _read_numbers(text, m).null_count() == text.null_count()]
            if len(whole) == 1:
                marks.add(whole[0])
        return marks


def _tidy(series: pl.Series) -> pl.Series:
    text = pl.first().cast(pl.String).str.strip_chars_end("\0").str.strip_chars()
    kept = pl.when(~text.str.to_lowercase().is_in(MISSING)).then(text)
    return series.to_frame().select(kept).to_series()


def _read_numbers(text: pl.Series, mark: str) -> pl.Series:
    """Null where a cell is not a number whose decimal mark is `mark`."""
    group = _OTHER_MARK[mark] + _GROUP
    cell = pl.first().str.replace_many(list("−－．０１２３４５６７８９"), list("--.0123456789"))
    valid = cell.str.contains(_NUMBER.format(group=group, mark=mark))
    plain = cell.str.replace_all(f"[{group}]", "").str.replace(mark, ".", literal=True)
    infinite = cell.str.contains(r"(?i)^[+-]?inf(inity)?$")
    number = pl.when(valid | infinite).then(plain.cast(pl.Float64, strict=False))
    return text.to_frame().select(number).to_series()
