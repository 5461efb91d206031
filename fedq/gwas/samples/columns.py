"""The columns of samples.tsv as numbers: codes for missing, case and control, and labels."""

from dataclasses import dataclass, field

import numpy as np

from fedq.errors import FedqError
from fedq.gwas.settings import GwasTask
from fedq.gwas.variants import Floats, Mask, Rows
from fedq.tables import Table, name_key
from fedq.tables.table import TRUTH

MAX_LABELS = 200
USUAL_MISSING = (-9999, -999, -99, -9)
# As (control, case).
USUAL_CODINGS = (("0", "1"), ("1", "2"), ("control", "case"), ("unaffected", "affected"))


@dataclass(frozen=True)
class Covariate:
    name: str
    # Numbers, or indexes into `labels`. NaN where missing.
    values: Floats = field(repr=False)
    labels: list[str] | None = field(default=None, repr=False)

    def terms(self, chosen: Mask) -> dict[str, Floats]:
        values = self.values[chosen]
        if self.labels is None:
            return {self.name: values}
        present = np.unique(values).astype(int)
        return {f"{self.name}={self.labels[at]}": (values == at) * 1.0 for at in present}


@dataclass(frozen=True)
class Reader:
    table: Table
    task: GwasTask
    # Each genotyped person's row, or -1. Values come in this order.
    rows: Rows

    def trait(self) -> tuple[Floats, tuple[str, str] | None]:
        """With the labels of controls and cases, if the model is logistic."""
        name = self.task.trait
        if self.task.model == "linear":
            return self._numbers(name), None
        values, labels = self._labels(name)
        present = {labels[at] for at in np.unique(values[~np.isnan(values)]).astype(int)}
        coding = self._coding(present)
        return np.where(np.isnan(values), np.nan, values == labels.index(coding[1])), coding

    def covariate(self, name: str) -> Covariate:
        cells = self.table.cells(name)
        numeric = np.count_nonzero(~np.isnan(cells.numbers) & ~self._declared_missing(name))
        text = np.count_nonzero(cells.is_text & ~self._declared_missing(name))
        if name in self.task.categorical or text > numeric:
            return Covariate(name, *self._labels(name))
        return Covariate(name, self._numbers(name))

    def _coding(self, present: set[str]) -> tuple[str, str]:
        place = f"{self.table.path}: `{self.task.trait}`"
        if len(present) != 2:
            plink = 'For PLINK\'s 1 = control, 2 = case and 0 = missing, set task.missing = "0".'
            raise FedqError(
                f"{place} has {len(present)} different values, but a logistic model needs two: "
                "case and control.",
                plink if present == {"0", "1", "2"} else "Leave unknown cells empty, or write NA.",
            )
        if self.task.case is not None:
            if (case := _label(str(self.task.case))) not in present:
                raise FedqError(f"{place} never has the value that task.case names.")
            return min(present - {case}), case
        for coding in USUAL_CODINGS:
            if present == set(coding):
                return coding
        raise FedqError(
            f"{place} is not coded 0/1 or 1/2, so it is unclear who the cases are.",
            "Name their value in task.case.",
        )

    @property
    def _usual_missing(self) -> tuple[int, ...]:
        """PLINK's files use 0 and -9 side by side."""
        return USUAL_MISSING if _label(str(self.task.missing or 0)) == "0" else ()

    def _declared_missing(self, name: str) -> Mask:
        if self.task.missing is None:
            return np.zeros(self.table.rows, bool)
        code = _label(str(self.task.missing))
        # Zero is PLINK's code for an unknown disease status. In other columns it is a value.
        if code == "0" and name != self.task.trait:
            return np.zeros(self.table.rows, bool)
        texts, index = self.table.distinct(name)
        return np.array([*(_label(text) == code for text in texts), False])[index]

    def _numbers(self, name: str) -> Floats:
        cells, missing = self.table.cells(name), self._declared_missing(name)
        if (text := cells.is_text & ~missing).any():
            raise FedqError(
                f"{self.table.where(name, text)}: expected a number but found text.",
                "Write a plain number or NA. For a covariate of labels, use task.categorical; "
                'for cases and controls, model = "logistic".',
            )
        values = np.where(missing, np.nan, cells.numbers)
        for code in self._usual_missing:
            if (coded := values == code).any():
                if (values[~coded] < code / 2).any():
                    raise FedqError(
                        f"{self.table.where(name, coded)}: cannot tell a value from a usual code "
                        "for missing.",
                        'Set task.missing to the code, or to "NA" if all numbers are values.',
                    )
                values[coded] = np.nan
        values = self._in_order(values)
        if (largest := np.nanmax(np.abs(values), initial=0)) and not 1e-30 <= largest <= 1e30:
            raise FedqError(
                f"{self.table.path}: the size of `{name}` is outside 1e-30 to 1e30.", "Rescale it."
            )
        return values

    def _labels(self, name: str) -> tuple[Floats, list[str]]:
        texts, index = self.table.distinct(name)
        if len(texts) > MAX_LABELS:
            raise FedqError(
                f"{self.table.path}: `{name}` is read as labels, and has over {MAX_LABELS}.",
                "Write numbers without units, and a disease status as 0/1 or 1/2.",
            )
        usual = map(str, self._usual_missing)
        labels = sorted({_label(text) for text in texts}.difference(usual))
        number = {label: at for at, label in enumerate(labels)}
        values = np.array([*(number.get(_label(text), np.nan) for text in texts), np.nan])[index]
        return self._in_order(np.where(self._declared_missing(name), np.nan, values)), labels

    def _in_order(self, values: Floats) -> Floats:
        return np.append(values, np.nan)[self.rows]


def _label(text: str) -> str:
    """One spelling for Case and case, and for 1, 1.0 and yes."""
    text = name_key(text)
    try:
        return f"{float(TRUTH.get(text, text.replace(',', '.'))):.15g}"
    except ValueError:
        return text
