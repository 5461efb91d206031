import subprocess
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from fedq.job import parse_job
from fedq_scenarios.generated.genotypes import draw, snps, write_cohorts
from support.plain import PlainFederation


@dataclass
class World:
    """Generated people. Change them as a test needs, then `run`."""

    folder: Path
    samples: pl.DataFrame
    copies: np.ndarray
    variants: pl.DataFrame
    random: np.random.Generator
    notes: dict = field(default_factory=dict)
    jobs: int = 0

    def __getitem__(self, column):
        return self.samples[column].to_numpy(writable=True)

    def add(self, **columns):
        self.samples = self.samples.with_columns(
            pl.Series(name, values) for name, values in columns.items()
        )

    @property
    def paths(self):
        return {site: self.folder / site for site in sorted(set(self["site"]))}

    def write(self):
        members = {path: np.flatnonzero(self["site"] == site) for site, path in self.paths.items()}
        members[self.folder / "all"] = np.arange(self.samples.height)
        write_cohorts(members, self.samples, self.variants, [self.copies])
        return self.paths

    def job(self, **task):
        return parse_job({"task": {"kind": "gwas", "trait": "y", **task}})

    def federation(self):
        """For a new job, at sites that remember the earlier ones."""
        self.jobs += 1
        return PlainFederation(self.folder / f"job{self.jobs}", notes=self.notes)

    def run(self, paths=None, **task):
        findings, _ = self.federation().run(self.job(**task), paths or self.write())
        return self.read(findings)

    def read(self, findings):
        """The results, and the summary."""
        summary = findings.write(self.folder)
        types = {"p_value": pl.String, "beta": pl.Float64}
        options = {"separator": "\t", "null_values": "NA", "schema_overrides": types}
        return pl.read_csv(self.folder / "results.tsv", **options), summary


@pytest.fixture
def make_world(tmp_path):
    def make(people=600, variants=40, sites="abc"):
        random = np.random.default_rng(1)
        copies = draw(random, random.uniform(0.15, 0.5, variants), people)
        site, age = np.arange(people) % len(sites), random.normal(50, 10, people)
        level = 0.5 * copies[0] + (age - 50) / 20 + site / 3
        samples = pl.DataFrame(
            {
                "IID": [f"p{number}" for number in range(people)],
                "site": np.array(list(sites))[site],
                "age": age,
                "sex": random.choice(["M", "F"], people),
                "y": level + random.normal(size=people),
                "ill": 1 + (level - 1 + random.logistic(size=people) > 0),
            }
        )
        return World(tmp_path, samples, copies, snps(variants), random)

    return make


@pytest.fixture
def world(make_world):
    return make_world()


@pytest.fixture
def glm(program):
    """plink2's results for a folder, with the effect allele as the .bim file's first."""

    def run(folder, trait, covariates, *modifiers):
        table = folder / "samples.tsv"
        command = [program("plink2"), "--bfile", folder / "cohort", "--out", folder / "plink"]
        command += ["--pheno", table, "--pheno-name", trait, "--covar", table, "--threads", "1"]
        command += ["--covar-name", *covariates, "--covar-variance-standardize", "--glm"]
        command += ["hide-covar", "omit-ref", "log10", "cols=+beta,+a1freq", *modifiers]
        subprocess.run(command, check=True, capture_output=True)
        (path,) = folder.glob(f"plink.{trait}.glm.*")
        return pl.read_csv(path, separator="\t", null_values="NA").rename({"ID": "rsid"})

    return run
