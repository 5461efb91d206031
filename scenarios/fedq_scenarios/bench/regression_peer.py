"""Times a whole federated GWAS on three sites against plink2 on their pooled data."""

import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from fedq.errors import FedqError
from fedq_scenarios.bench.usage import command_seconds
from fedq_scenarios.genotyped import Copies, draw, lose_calls, snps, write_cohorts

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
    """Seconds for each whole command, and how many times faster fedq was."""
    if (plink := shutil.which("plink2")) is None:
        raise FedqError("This benchmark needs plink2.", "Install Debian's package of that name.")
    write_inputs(samples, variants, folder)
    job, out, table = folder / "job.toml", folder / "fedq", folder / "all" / "samples.tsv"
    job.write_text(
        f'[task]\nkind = "gwas"\ntrait = "{model}"\nmodel = "{model}"\n'
        f"covariates = {list(COVARIATES)}\n"
    )
    shutil.rmtree(out, ignore_errors=True)  # A finished run would only be resumed.
    inputs = "--bfile", folder / "all" / "cohort", "--pheno", table, "--covar", table
    test = "--pheno-name", model, "--covar-name", *COVARIATES, "site", "--glm", "hide-covar"
    # plink2 runs its own threads, and is slower if its BLAS adds more.
    plink_s = command_seconds(
        plink, *inputs, *test, "--out", folder / "plink", OPENBLAS_NUM_THREADS="1"
    )
    named = [word for site in SITES for word in ("--site", f"{site}={folder / site}")]
    fedq_s = command_seconds(sys.executable, "-m", "fedq", "run", job, *named, "--out", out)
    return {
        "model": model,
        "samples": samples,
        "variants": variants,
        "fedq_s": fedq_s,
        "plink_s": plink_s,
        "speedup": plink_s / fedq_s,
    }
