import numpy as np
import polars as pl
import pytest

from fedq.job import parse_job
from support.plain import PlainFederation


def make_cohort(seed, size=40):
    """A/G SNPs, the same at every site, with statistics of its own."""
    random = np.random.default_rng(seed)
    return pl.DataFrame(
        {
            "SNP": [f"rs{number + 1}" for number in range(size)],
            "CHR": 1,
            "BP": 1000 + np.arange(size),
            "A1": "A",
            "A2": "G",
            "EAF": random.uniform(0.1, 0.9, size),
            "BETA": random.normal(0, 0.1, size),
            "SE": random.uniform(0.02, 0.08, size),
            "N": 1000 + seed,
        }
    )


class Consortium:
    """Sites named a, b, c..., whose records of past releases outlive each job."""

    def __init__(self, folder):
        self.folder, self.federation = folder, PlainFederation(folder)

    @staticmethod
    def job(min_size=3, **task):
        return parse_job({"task": {"kind": "gwas-meta", **task}, "groups": {"min_size": min_size}})

    def paths(self, cohorts):
        named = (
            cohorts if isinstance(cohorts, dict) else dict(zip("abcdefg", cohorts, strict=False))
        )
        paths = {}
        for name, cohort in named.items():
            paths[name] = cohort
            if isinstance(cohort, pl.DataFrame):
                paths[name] = self.folder / f"{name}.tsv"
                cohort.write_csv(paths[name], separator="\t", null_value="NA")
        return paths

    def run(self, cohorts, **settings):
        return self.read(self.federation.run(self.job(**settings), self.paths(cohorts))[0])

    def read(self, findings):
        summary = findings.write(self.folder)
        text = dict.fromkeys(("rsid", "p_value"), pl.String)
        path = self.folder / "results.tsv"
        return pl.read_csv(path, separator="\t", null_values="NA", schema_overrides=text), summary


@pytest.fixture
def cohort():
    return make_cohort


@pytest.fixture
def consortium(tmp_path):
    return Consortium(tmp_path)
