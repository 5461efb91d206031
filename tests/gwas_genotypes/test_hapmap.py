"""Real genotypes in three sites, against PLINK on the same people."""

import subprocess

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

from fedq.gwas.genotypes.sets import open_genotypes
from fedq_scenarios.generated.genotypes import MISSING

PCS = [f"PC{number}" for number in range(1, 6)]
# PLINK prints six digits.
PRINTED = 6e-6


@pytest.fixture
def hapmap(world, real_data, tmp_path):
    source = real_data / "hapmap3"
    (whole := tmp_path / "whole").mkdir()
    for file in source.glob("hm3.*"):
        (whole / file.name).symlink_to(file)
    dosages = np.vstack([block.dosages() for block in open_genotypes(whole).blocks()])
    world.copies = np.nan_to_num(dosages, nan=MISSING).astype(np.uint8)
    world.variants = pl.read_csv(source / "hm3.bim", separator="\t", has_header=False)
    names = ("pheno_simulated.tsv", "covar.tsv", "pops.tsv")
    traits, pcs, peoples = (
        pl.read_csv(source / name, separator="\t", infer_schema_length=None) for name in names
    )
    world.samples = traits.select(
        "IID", "Q", "B", *pcs[PCS], peoples["POP"], site="s" + pl.col("SITE").cast(pl.String)
    )
    return world


def complete(ours, theirs):
    both = ours.join(theirs, on="rsid").filter(pl.col("n") == 957)
    assert (both["effect_allele"] == both["A1"]).all()
    return both


def test_pooled_linear_results_are_plinks(hapmap, glm):
    ours, summary = hapmap.run(trait="Q", covariates=PCS)
    both = complete(ours, glm(hapmap.folder / "all", "Q", [*PCS, "site"]))
    assert both.height > 5000
    for mine, plinks in (
        ("beta", "BETA"),
        ("standard_error", "SE"),
        ("neg_log_10_p_value", "LOG10_P"),
        ("effect_allele_frequency", "A1_FREQ"),
    ):
        assert_allclose(both[mine], both[plinks], rtol=PRINTED, atol=1e-11)
    assert summary["variants"] + summary["withheld"]["too_few_sites"] == 14079


def test_refitted_logistic_results_are_plinks(hapmap, glm):
    ours, summary = hapmap.run(trait="B", model="logistic", covariates=PCS, refit_below=0.05)
    both = complete(ours, glm(hapmap.folder / "all", "B", [*PCS, "site"]))
    refitted, scored = both.filter(test="wald"), both.filter(test="score")
    assert refitted.height > 200
    assert summary["tests"].get("firth", 0) < 10
    # plink2 fits in single precision.
    assert_allclose(refitted["beta"], refitted["BETA"], rtol=2e-5)
    assert_allclose(refitted["standard_error"], refitted["SE"], rtol=2e-4)
    assert_allclose(scored["beta"] / scored["standard_error"], scored["Z_STAT"], atol=0.1)


def test_meta_analysis_is_plinks(hapmap, glm, program):
    ours, _ = hapmap.run(trait="Q", covariates=PCS[:2], method="meta")
    for path in hapmap.paths.values():
        local = glm(path, "Q", PCS[:2]).select("A1", "BETA", "SE", SNP="rsid", A2="REF", P=0.5)
        local.drop_nulls().write_csv(path / "local.txt", separator="\t")
    files, out = [path / "local.txt" for path in hapmap.paths.values()], hapmap.folder / "plink"
    command = [program("plink1.9"), "--meta-analysis", *files, "+", "qt", "no-map", "--out", out]
    subprocess.run(command, check=True, capture_output=True)
    header, *rows = map(str.split, out.with_suffix(".meta").read_text().splitlines())
    theirs = pl.DataFrame(rows, header, orient="row").rename({"SNP": "rsid"})
    both = ours.join(theirs, on="rsid").filter(n=957, N="3")
    assert both.height > 5000
    assert_allclose(both["beta"], both["BETA"].cast(float), atol=5.1e-5)
    assert_allclose(both["p_value"].cast(float), both["P"].cast(float), rtol=6e-4)
    assert_allclose(both["het_i2"], both["I"].cast(float), atol=0.006)


@pytest.mark.parametrize("method", ["pooled", "meta"])
def test_joint_components_remove_confounding_by_ancestry(hapmap, method):
    continents = {"ASW": 1.6, "LWK": 2, "MKK": 1.5, "YRI": 2, "CHB": -1, "CHD": -1, "JPT": -1}
    shift = hapmap.samples["POP"].replace_strict(continents, default=0, return_dtype=float)
    hapmap.add(y=shift + hapmap.random.normal(size=957))
    assert hapmap.run(method=method)[1]["lambda"] > 3
    assert 0.95 < hapmap.run(method=method, pcs=5)[1]["lambda"] < 1.05
    assert pl.read_csv(hapmap.folder / "job2/s0/pcs.tsv", separator="\t").shape == (296, 6)
