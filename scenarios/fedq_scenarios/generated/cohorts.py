"""Made-up cohorts that differ from site to site, as real ones do."""

import csv
from collections.abc import Callable
from pathlib import Path

import msgspec
import numpy as np

from fedq.errors import FedqError
from fedq.job import Job
from fedq.protocol.node import Array
from fedq.tasks.settings import TableTask
from fedq_scenarios.generated import drift
from fedq_scenarios.scenario import Generated, Scenario

MAX_CELLS = 10**8


def trainer_of(scenario: Scenario) -> str | None:
    """A custom job that names no trainer gets the one for generated data."""
    stand_in = f"{drift.__file__}:{drift.Drift.__name__}"
    return scenario.trainer or (stand_in if scenario.job.kind == "custom" else None)


def site_data(scenario: Scenario, folder: Path) -> dict[str, Path]:
    """Each site's data, written into `folder` for those that name none."""
    paths = {}
    for number, site in enumerate(scenario.each_site):
        if site.data:
            paths[site.name] = Path(site.data)
            continue
        folder.mkdir(parents=True, exist_ok=True)
        cohort = Cohort(scenario.job, scenario.generated, scenario.seed, number, site.rows)
        paths[site.name] = cohort.write(folder, site.name)
    return paths


class Cohort:
    def __init__(self, job: Job, shape: Generated, seed: int, number: int, rows: int) -> None:
        self._job, self._shape, self._number, self._rows = job, shape, number, rows
        # What is true everywhere, and what is particular to this site.
        self._nature = np.random.default_rng([seed, 0])
        self._local = np.random.default_rng([seed, 1, number])

    def write(self, folder: Path, name: str) -> Path:
        job, shape = self._job, self._shape
        if job.kind == "custom":
            seed = int(self._local.integers(2**32))
            spec = drift.Spec(self._rows, shape.features, shape.skew, seed, job.training.updates)
            (path := folder / f"{name}.json").write_bytes(msgspec.json.encode(spec))
            return path
        if job.kind == "gwas":
            raise FedqError(f"{name} needs `data`: genotypes are not generated for scenarios.")
        if shape.features * (self._rows if job.trains else 10) > MAX_CELLS:
            raise FedqError(f"A generated table has at most {MAX_CELLS:,} cells.")
        columns = self._table(job.task) if isinstance(job.task, TableTask) else self._statistics()
        with (path := folder / f"{name}.csv").open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(columns)
            writer.writerows(zip(*(column.tolist() for column in columns.values()), strict=True))
        return path

    def _table(self, task: TableTask) -> dict[str, Array]:
        names = task.features or [f"x{number + 1}" for number in range(self._shape.features)]
        makers: dict[str, Callable[[int], tuple[Array, Array]]] = {
            "linear": self._trait,
            "logistic": self._disease,
        }
        features, target = makers.get(self._job.kind, self._classes)(len(names))
        return {**dict(zip(names, features.T, strict=True)), task.target: target}

    def _trait(self, variants: int) -> tuple[Array, Array]:
        """Allele counts, at frequencies that have drifted apart, and a trait that they shape."""
        skew = self._shape.skew
        ancestral = self._nature.uniform(0.15, 0.85, variants)
        effects = self._nature.normal(0, 2.5 / np.sqrt(variants), variants)
        closeness = 2 / max(skew, 0.01) ** 2
        frequencies = self._local.beta(ancestral * closeness, (1 - ancestral) * closeness)
        dosages = self._local.binomial(2, frequencies.clip(0.02, 0.98), (self._rows, variants))
        trait = (dosages - 2 * ancestral) @ effects + self._local.normal(0, 1, self._rows)
        return dosages, trait.round(4)

    def _disease(self, variants: int) -> tuple[Array, Array]:
        dosages, liability = self._trait(variants)
        return dosages, (liability > 0).astype(int)

    def _classes(self, features: int) -> tuple[Array, Array]:
        """Overlapping clusters. A share `skew` of a site's rows is from two classes of its own."""
        classes, rows = self._shape.classes, self._rows
        centres = self._nature.normal(0, 2.5 / np.sqrt(features), (classes, features))
        own = (2 * self._number + self._local.integers(2, size=rows)) % classes
        anywhere = self._local.integers(classes, size=rows)
        labels = np.where(self._local.random(rows) < self._shape.skew, own, anywhere)
        return (centres[labels] + self._local.normal(0, 1, (rows, features))).round(4), labels

    def _statistics(self) -> dict[str, Array]:
        """A GWAS's results, in which the first variant has a true effect."""
        variants, rows = self._shape.features, self._rows
        frequency = self._nature.uniform(0.1, 0.4, variants)
        error = 1 / np.sqrt(2 * frequency * (1 - frequency) * rows)
        effect = np.where(np.arange(variants) == 0, 0.3, 0.0)
        return {
            "chromosome": np.ones(variants, int),
            "base_pair_location": 1000 * np.arange(1, variants + 1),
            "effect_allele": np.full(variants, "A"),
            "other_allele": np.full(variants, "G"),
            "beta": self._local.normal(effect, error).round(6),
            "standard_error": error.round(6),
            "effect_allele_frequency": frequency.round(4),
            "n": np.full(variants, rows),
        }
