"""Times a whole federated GWAS on three sites against plink2 on their pooled data."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from fedq_scenarios.bench.meta_peer import against, find_plink
from fedq_scenarios.bench.usage import command_seconds
from fedq_scenarios.generated.genotypes import Copies, draw, lose_calls, snps, write_cohorts

SITES = ("north", "south", "west")
COVARIATES = tuple(f"c{number}" for number in range(10))
MISSING_CALLS = 0.01


def write_inputs(samples: int, variants: int, folder: Path) -> None:
    """A folder for each site, and one for all of them, with a trait for each model."""
    random, site = np.random.default_rng(0), np.arange(samples) * len(SITES) // samples
    covariates = random.standard_normal((samples, len(COVARIATES)))
    level = covariates.sum(axis=1) / 5 + site / 4
    table = pl.DataFrame({"IID": [f"p{number}" for number in range(samples)]}).with_columns(
        *pl.DataFrame(covariates.round(5), list(COVARIATES), orient="row"),
        linear=(level + random.standard_normal(samples)).round(5),
        logistic=1 + (level - 1 + random.logistic(size=samples) > 0),
        site=np.array(SITES)[site],
    )

    def blocks() -> Iterator[Copies]:
        size = max((1 << 22) // samples, 1)
        for start in range(0, variants, size):
            frequency = random.uniform(0.02, 0.5, min(size, variants - start))
            yield lose_calls(random, draw(random, frequency, samples), MISSING_CALLS)

    members = {folder / name: np.flatnonzero(site == at) for at, name in enumerate(SITES)}
    write_cohorts(members | {folder / "all": np.arange(samples)}, table, snps(variants), blocks())


def measure(model: str, samples: int, variants: int, folder: Path) -> dict[str, Any]:
    plink, table = find_plink("plink2"), folder / "all" / "samples.tsv"
    write_inputs(samples, variants, folder)
    inputs = "--bfile", folder / "all" / "cohort", "--pheno", table, "--covar", table
    test = "--pheno-name", model, "--covar-name", *COVARIATES, "site", "--glm", "hide-covar"
    # plink2 runs its own threads, and is slower if its BLAS adds more.
    plink_s = command_seconds(
        plink, *inputs, *test, "--out", folder / "plink", OPENBLAS_NUM_THREADS="1"
    )
    job = (
        f'[task]\nkind = "gwas"\ntrait = "{model}"\nmodel = "{model}"\n'
        f"covariates = {list(COVARIATES)}\n"
    )
    times = against(plink_s, job, {site: folder / site for site in SITES}, folder)
    return {"model": model, "samples": samples, "variants": variants} | times
