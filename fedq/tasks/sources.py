"""A site's data: a table, or a folder of genotypes with its table of samples."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from fedq.errors import FedqError

if TYPE_CHECKING:
    from fedq.tables import Table
    from fedq.tasks.cohort import Cohort


@dataclass(frozen=True)
class Source:
    table: "Table"
    # The genotypes of the table's rows.
    genotypes: "Cohort | None" = None

    @property
    def cohort(self) -> "Cohort":
        if self.genotypes is None:
            raise FedqError(
                f"The model needs genotypes, but {self.table.path} is only a table.",
                "Give a folder with a genotype set and samples.tsv.",
            )
        return self.genotypes


def read_source(path: Path | str, cache: Path | None = None) -> Source:
    # Imported here, so that the aggregator loads neither reader, and a site only its own.
    if not Path(path).is_dir():
        from fedq.tables import read_table

        return Source(read_table(path))
    from fedq.tasks.cohort import read_cohort

    return Source(*read_cohort(Path(path), cache))
