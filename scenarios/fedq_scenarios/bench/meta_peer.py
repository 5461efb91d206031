"""Times a whole federated meta-analysis against PLINK 1.9's, on the same files."""

import shutil
import sys
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from fedq.errors import FedqError
from fedq_scenarios.bench.usage import command_seconds

# The share of all variants that each site lacks.
ABSENT = 0.02
JOB = '[task]\nkind = "gwas-meta"\n'


def write_cohorts(sites: int, variants: int, folder: Path) -> dict[str, Path]:
    """Each site has `variants` SNPs, mostly shared, and names its own effect allele for each."""
    random, size = np.random.default_rng(0), round(variants / (1 - ABSENT))
    letters, first = pl.Series(list("ACGT")), random.integers(4, size=size)
    second = (first + random.integers(1, 4, size)) % 4
    per_chromosome = -(-size // 22)
    step = min(200_000_000 // per_chromosome, 3000)
    shared = pl.DataFrame(
        {
            "SNP": "rs" + pl.Series(random.permutation(size) * 37 + 1).cast(pl.String),
            "CHR": np.arange(size) // per_chromosome + 1,
            "BP": np.arange(size) % per_chromosome * step + random.integers(step, size=size) + 1,
        }
    )
    frequency, paths = random.uniform(0.01, 0.99, size), {}
    for site in range(sites):
        n, swapped = 5000 * (site % 5 + 1), random.random(size) < 0.5
        own = random.binomial(2 * n, frequency) / (2 * n)
        error = 1 / np.sqrt(2 * n * own * (1 - own))
        cohort = shared.with_columns(
            A1=letters.gather(np.where(swapped, second, first)),
            A2=letters.gather(np.where(swapped, first, second)),
            EAF=np.where(swapped, 1 - own, own),
            BETA=random.normal(0, error),
            SE=error,
            P=random.random(size),
            N=n,
        )[np.sort(random.permutation(size)[:variants])]
        paths[f"site{site}"] = path = folder / f"site{site}.tsv"
        cohort.write_csv(path, separator="\t", float_precision=6)
    return paths


def measure(sites: int, variants: int, folder: Path) -> dict[str, Any]:
    plink = find_plink("plink1.9")
    folder.mkdir(parents=True, exist_ok=True)
    paths = write_cohorts(sites, variants, folder)
    plink_s = command_seconds(
        plink, "--meta-analysis", *paths.values(), "+", "qt", "--out", folder / "plink"
    )
    return {"sites": sites, "variants": variants} | against(plink_s, JOB, paths, folder)


def find_plink(name: str) -> str:
    if (plink := shutil.which(name)) is None:
        raise FedqError(f"This benchmark needs {name}.", "Install Debian's package of that name.")
    return plink


def against(plink_s: float, job: str, paths: dict[str, Path], folder: Path) -> dict[str, float]:
    """Seconds for each whole command, and how many times faster fedq was."""
    file, out = folder / "job.toml", folder / "fedq"
    file.write_text(job)
    shutil.rmtree(out, ignore_errors=True)  # A finished run would only be resumed.
    named = [f"--site={site}={path}" for site, path in paths.items()]
    fedq_s = command_seconds(sys.executable, "-m", "fedq", "run", file, *named, "--out", out)
    return {"fedq_s": fedq_s, "plink_s": plink_s, "speedup": plink_s / fedq_s}
