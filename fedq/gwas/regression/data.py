"""A site's data for one job. Costly results are kept in the job's folder, to resume from."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import safetensors.numpy
from blake3 import blake3
from numpy.typing import NDArray

from fedq.errors import FedqError
from fedq.gwas.algebra import stack
from fedq.gwas.faults import in_words
from fedq.gwas.genotypes.sets import Genotypes
from fedq.gwas.regression.analysis import Estimates, analyse
from fedq.gwas.regression.model import Model, Panel
from fedq.gwas.regression.quality import Quality, Usable, measure, usable
from fedq.gwas.releases import hash_files
from fedq.gwas.samples.cohort import Cohort
from fedq.gwas.settings import GwasTask
from fedq.gwas.variants import Floats, Mask, Rows
from fedq.provisioning.files import write_file

FORMAT = 1
Arrays = dict[str, NDArray[Any]]


class SiteData:
    def __init__(self, genotypes: Genotypes, cohort: Cohort, task: GwasTask, folder: Path) -> None:
        self.genotypes, self.cohort, self._task, self._folder = genotypes, cohort, task, folder
        arrays = cohort.chosen, cohort.trait, *cohort.terms.values()
        as_read = b"".join(sorted(blake3(values.tobytes()).digest() for values in arrays))
        # What later jobs on this trait are held to. The last is there because a job's `missing`
        # or `case` could change how one site alone reads the same columns.
        self.sources = {
            "": hash_files(*genotypes.files),
            **cohort.hashes,
            repr(sorted(cohort.hashes)): blake3(as_read).digest(),
        }
        self.fingerprint = blake3(f"{FORMAT} {task!r} {self.sources!r}".encode()).digest()

    @cached_property
    def quality(self) -> Quality:
        count = lambda: vars(measure(self.genotypes, self.cohort, self._task))  # noqa: E731
        return Quality(**self.cached("quality", b"", count))

    def usable(self, by_name: bool) -> Usable:
        report, by_name = self._folder / "dropped.tsv", by_name or self._task.match == "rsid"
        found = usable(self.genotypes.variants(), self.quality, by_name, report)
        if not len(found.variants):
            raise FedqError(
                f"{self.genotypes.path} has no usable variant ({in_words(found.dropped)}).",
                "`fedq gwas check` shows how the data is read.",
            )
        return found

    def panel(self, haploid: Mask, rows: Rows, flipped: Mask) -> Panel:
        return Panel(self.genotypes, self.cohort, self.quality, haploid, rows, flipped)

    def model(self, panel: Panel, shared: tuple[str, ...], pcs: Floats) -> Model:
        terms, size = self.cohort.terms, self.cohort.size
        own = stack((values for name, values in terms.items() if name not in shared), size)
        common = stack((terms[name] for name in shared), size)
        if self._task.method == "pooled":
            common = np.hstack([common, pcs])
        else:
            own = np.hstack([own, pcs])
        return Model(panel, own, common, self._task.model == "logistic")

    def local_results(self, found: Usable, pcs: Floats) -> pl.DataFrame:
        """This site's own GWAS, in the columns that a meta-analysis takes."""
        rows = np.sort(found.variants.rows)
        panel = self.panel(found.haploid, rows, np.zeros(rows.size, bool))
        del found  # Its names are freed before the table is read again.

        def test() -> Arrays:
            estimates = _alone(self._task, self.model(panel, (), pcs), rows.size)
            return {"beta": estimates.beta, "standard_error": estimates.error}

        results = self.cached("results", rows.tobytes() + pcs.tobytes(), test)
        return self.genotypes.variants()[rows].with_columns(
            **results,
            frequency=self.quality.means[rows] / 2,
            n=self.quality.called[rows],
            line=(rows + 1).astype(np.uint32),
        )

    def cached(self, name: str, inputs: bytes, compute: Callable[[], Arrays]) -> Arrays:
        key = blake3(self.fingerprint + inputs).hexdigest(8)
        path = self._folder / f"{name}-{key}.safetensors"
        if path.exists():
            return safetensors.numpy.load_file(path)
        write_file(path, safetensors.numpy.save(arrays := compute()), private=True)
        return arrays


def _alone(task: GwasTask, model: Model, slots: int) -> Estimates:
    analysis = analyse(task, slots, 0)
    try:
        asked = next(analysis)
        while True:
            asked = analysis.send(model.answer(*asked))
    except StopIteration as stop:
        estimates: Estimates = stop.value
        return estimates
