"""A consortium that grows, over mutual TLS."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest

SIZE = 50


def write_cohort(name, seed):
    random = np.random.default_rng(seed)
    table = pl.DataFrame({"BP": 1 + np.arange(SIZE), "BETA": random.normal(0, 0.1, SIZE)})
    table = table.with_columns(CHR=1, A1=pl.lit("A"), A2=pl.lit("G"), SE=0.1, EAF=0.3, N=500)
    table.write_csv(f"{name}.csv")
    return table["BETA"].to_numpy()


def test_a_new_cohort_or_a_corrected_one_is_summed_once_operators_release_again(trio):
    def start(out):
        return trio.start("aggregator", "run", "fed", "meta.toml", "--out", out)

    def refused(job, why):
        job.ends(1)
        assert why in job.log and "fedq site approve --release-again" in job.log

    def check(job, out):
        job.ends()
        assert json.loads(Path(out, "summary.json").read_text())["sites"] == list(betas)
        found = pl.read_csv(f"{out}/results.tsv", separator="\t")["beta"].to_numpy()
        assert found == pytest.approx(np.mean(list(betas.values()), axis=0), abs=1e-9)

    def add(name):
        betas[name] = write_cohort(name, len(betas))
        trio.edit(f"{name}/site.toml", f'data = "{trio.folder}"', f'data = "../{name}.csv"')
        trio.start_sites(name)

    betas = {}
    Path("meta.toml").write_text('[task]\nkind = "gwas-meta"\n')
    for name in "abc":
        add(name)
    job = start("three")
    trio.approve(*"abc")
    check(job, "three")

    trio.enroll("d")
    trio.join(*"abcd")
    add("d")
    job = start("four")
    trio.approve(*"bcd")
    trio.approve("a", options=["--release-again"])
    refused(job, "with other sites, or another `match`, at b, c.")
    for name in "bc":
        assert "Subtracting" in trio.fedq("site", "approve", name, "--yes", "--release-again")
    check(start("four"), "four")

    betas["d"] = write_cohort("d", 9)
    job = start("corrected")
    trio.approve(*"abcd")
    refused(job, "with other data, at d.")
    trio.fedq("site", "approve", "d", "--yes", "--release-again")
    check(start("corrected"), "corrected")
