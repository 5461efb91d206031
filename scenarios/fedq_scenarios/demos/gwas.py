"""`fedq demo gwas`: a signal that no cohort finds alone, and that they find together."""

import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

from fedq.gwas.genotypes.sets import open_genotypes
from fedq.gwas.regression.data import SiteData
from fedq.gwas.samples.cohort import read_cohort
from fedq.gwas.settings import GwasTask
from fedq.gwas.significance import GENOME_WIDE, neg_log_10_p
from fedq.settings import convert, read_toml
from fedq_scenarios.generated.genotypes import draw, lose_calls, snps, write_cohorts
from fedq_scenarios.local import api

COHORTS = {"east": 1800, "north": 2200, "south": 2000, "west": 1600}
VARIANTS, CAUSAL, ODDS_RATIO = 10_000, 3_900, 1.26
JOB = """\
[task]
kind = "gwas"
trait = "disease"
model = "logistic"
covariates = ["age", "sex"]
"""


def run(out: Path) -> None:
    folder = out / "cohorts"
    paths, job = _generate(folder), folder / "job.toml"
    job.write_text(JOB)
    planted = snps(VARIANTS)["rsid"][CAUSAL]
    print(
        f"{len(COHORTS)} generated cohorts have {VARIANTS:,} SNPs each. One, {planted}, "
        f"multiplies the odds of a disease by {ODDS_RATIO}.\n"
    )
    task = convert(read_toml(job)["task"], GwasTask, str(job))
    alone = {name: _alone(path, task) for name, path in paths.items()}
    summary = api.run(job, paths, out, progress=sys.stderr.isatty())
    together = pl.read_csv(out / "results.tsv", separator="\t", null_values="NA")

    print(f"{'':<10}{'people':>7}  {f'odds ratio of {planted}':<24}{'p':<9}hits (p < 5e-8)")
    for name, results in alone.items():
        print(_row(name, summary["people"][name], results, planted))
    print(_row("together", sum(summary["people"].values()), together, planted))
    print(
        f"\nEach cohort ran as a process of its own, and the aggregator saw only sums over all "
        f"{len(COHORTS)}. Inflation λ is {summary['lambda']:.3f}.\n"
        f"Results: {out / 'results.tsv'}\nPlots: fedq report {out}"
    )


def _generate(folder: Path) -> dict[str, Path]:
    random, people = np.random.default_rng(0), sum(COHORTS.values())
    cohort = np.repeat(np.arange(len(COHORTS)), list(COHORTS.values()))
    frequency = random.uniform(0.05, 0.5, VARIANTS)
    frequency[CAUSAL] = 0.3
    copies = np.vstack([draw(random, part, people) for part in np.array_split(frequency, 20)])
    age, male = random.normal(55 + 2 * cohort, 10).round(), random.random(people) < 0.5
    risk = np.log(ODDS_RATIO) * copies[CAUSAL] + (age - 60) / 30 + male / 4 - cohort / 5 - 0.3
    samples = pl.DataFrame(
        {
            "IID": [f"p{number}" for number in range(people)],
            "disease": 1 * (risk + random.logistic(size=people) > 0),
            "age": age,
            "sex": np.where(male, "M", "F"),
        }
    )
    members = {folder / name: np.flatnonzero(cohort == at) for at, name in enumerate(COHORTS)}
    blocks = (lose_calls(random, part, 0.005) for part in np.array_split(copies, 20))
    write_cohorts(members, samples, snps(VARIANTS), blocks)
    return {path.name: path for path in members}


def _alone(path: Path, task: GwasTask) -> pl.DataFrame:
    """The GWAS that one cohort could run by itself."""
    genotypes = open_genotypes(path)
    cohort = read_cohort(genotypes, task)
    with tempfile.TemporaryDirectory() as scratch:
        data = SiteData(genotypes, cohort, task, Path(scratch))
        results = data.local_results(data.usable(by_name=False), np.empty((cohort.size, 0)))
    z = (results["beta"] / results["standard_error"]).to_numpy()
    return results.with_columns(rsid="name", neg_log_10_p_value=neg_log_10_p(z))


def _row(name: str, people: int, results: pl.DataFrame, planted: str) -> str:
    found = results.filter(rsid=planted).row(0, named=True)
    low, ratio, high = np.exp(found["beta"] + np.array([-1.96, 0, 1.96]) * found["standard_error"])
    hits = results.filter(pl.col("neg_log_10_p_value") > GENOME_WIDE)["rsid"]
    return (
        f"{name:<10}{people:>7,}  {f'{ratio:.2f} ({low:.2f} to {high:.2f})':<24}"
        f"{10 ** -found['neg_log_10_p_value']:<9.1e}{', '.join(hits) or 'none'}"
    )
