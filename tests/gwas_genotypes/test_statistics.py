"""Federated results against textbook fits of the pooled data."""

import subprocess
import tracemalloc

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

from fedq.errors import FedqError
from fedq.gwas.regression import steps as regression_steps
from fedq.gwas.significance import t_neg_log_10_p
from fedq_scenarios.generated.genotypes import MISSING, draw, lose_calls, write_cohorts

MODELS = pytest.mark.parametrize(("model", "trait"), [("linear", "y"), ("logistic", "ill")])


def textbook(world, model, covariates, copies=None):
    """β and SE for each variant, with an intercept and mean imputation in each site."""
    sites = [world["site"] == site for site in world.paths]
    found = []
    for row in world.copies if copies is None else copies:
        dosage = np.where(row == MISSING, np.nan, row)
        for site in sites:
            dosage[site & np.isnan(dosage)] = np.nanmean(dosage[site])
        design = np.column_stack([dosage, *sites, *covariates])
        if model == "linear":
            beta, [squares], *_ = np.linalg.lstsq(design, world["y"])
            weights = np.full(len(design), (len(design) - beta.size) / squares)
        else:
            beta = np.zeros(design.shape[1])
            for _ in range(12):
                fitted = 1 / (1 + np.exp(-design @ beta))
                weights, gradient = fitted * (1 - fitted), (world["ill"] - 1 - fitted) @ design
                beta += np.linalg.solve(design.T * weights @ design, gradient)
        found.append((beta[0], np.linalg.inv(design.T * weights @ design)[0, 0] ** 0.5))
    return np.array(found)


def agree(results, expected):
    assert_allclose(results["beta"], expected[:, 0], rtol=1e-7, atol=1e-8)
    assert_allclose(results["standard_error"], expected[:, 1], rtol=2e-5)


@MODELS
def test_missing_calls_labels_and_site_covariates(world, model, trait):
    world.copies = lose_calls(world.random, world.copies, 0.03)
    world.add(depth=world.random.normal(size=600))
    results, summary = world.run(
        trait=trait,
        model=model,
        covariates=["age", "sex"],
        site_covariates=["depth"],
        refit_below=1,
    )
    own = [world["depth"] * (world["site"] == site) for site in "abc"]
    agree(results, textbook(world, model, [world["age"], world["sex"] == "M", *own]))
    called = world.copies != MISSING
    assert results["n"].to_list() == called.sum(axis=1).tolist()
    assert_allclose(results["effect_allele_frequency"], world.copies.mean(axis=1, where=called) / 2)
    assert summary["shared_terms"] == ["age", "sex=f", "sex=m"]


@MODELS
def test_many_small_questions_give_the_same(world, model, trait, monkeypatch):
    monkeypatch.setattr(regression_steps, "MAX_VALUES", 100)
    results, _ = world.run(trait=trait, model=model, refit_below=1)
    agree(results, textbook(world, model, []))


@MODELS
def test_meta_combines_each_sites_own_fit(world, model, trait):
    results, _ = world.run(
        trait=trait, model=model, covariates=["age"], method="meta", refit_below=1
    )
    everyone, copies, fits = world.samples, world.copies, []
    for site in "abc":
        world.samples, here = everyone.filter(site=site), (everyone["site"] == site).to_numpy()
        fits.append(textbook(world, model, [world["age"]], copies[:, here]))
    beta, error = np.array(fits).T
    weights = error**-2
    assert_allclose(results["beta"], np.average(beta, axis=1, weights=weights), atol=1e-5)
    assert_allclose(results["standard_error"], weights.sum(axis=1) ** -0.5, rtol=1e-4)


@pytest.mark.parametrize("unit", [1e-20, 1e20])
def test_any_units_keep_their_precision(world, unit):
    expected = textbook(world, "linear", [world["age"]])
    world.add(y=(world["y"] + 1000) * unit, age=(world["age"] + 1e6) / unit)
    results, _ = world.run(covariates=["age"])
    agree(results.select(pl.col("beta", "standard_error") / unit), expected)


@pytest.mark.parametrize("male_x", ["0/2", "0/1"])
def test_swapped_alleles_another_order_and_men_on_x(world, male_x):
    world.variants = world.variants.with_columns(chromosome=pl.lit("X"), position=np.arange(1, 41))
    male = world["sex"] == "M"
    world.copies[:, male] = 2 * (world.copies[:, male] > 0)
    paths = world.write()
    swapped = world.variants.with_columns(effect="other", other="effect", chromosome=23)
    members = {paths["b"]: np.flatnonzero(world["site"] == "b")}
    write_cohorts(members, world.samples, swapped[::-1], [2 - world.copies[::-1]])
    results, _ = world.run(paths, covariates=["sex"], male_x=male_x)
    coded = world.copies / (1 + male * (male_x == "0/1"))
    agree(results, textbook(world, "linear", [male], coded))


def test_men_coded_0_1_need_sex_among_the_covariates(world):
    with pytest.raises(FedqError, match="Add sex to"):
        world.run(male_x="0/1")


def test_a_site_without_a_variant_counts_as_monomorphic(make_world):
    world = make_world(sites="abcd")
    world.copies[3, world["site"] == "d"] = 0
    results, _ = world.run(covariates=["age"])
    agree(results, textbook(world, "linear", [world["age"]]))
    assert results.select("n", "n_sites").row(3) == (450, 3)


def test_collinear_covariates_and_variants(world):
    world.add(lead=world.copies[5], months=12 * world["age"], centre=world["site"])
    results, summary = world.run(covariates=["age", "months", "centre", "lead"])
    assert results.select("test", "beta", "p_value").row(5) == ("collinear", None, None)
    agree(results[:5], textbook(world, "linear", [world["age"], world["lead"]], world.copies[:5]))
    assert "Each site fitted `centre` for itself" in summary["warnings"][0]


def test_rare_and_separated_variants_get_firths_test(make_world, glm):
    world = make_world(people=3000, variants=3)
    world.add(ill=1 + (world.random.random(3000) < 0.05))
    cases, controls = (np.flatnonzero(world["ill"] == code) for code in (2, 1))
    world.copies[1:] = 0
    world.copies[1, cases[:20]] = 1
    world.copies[2, np.r_[cases[:6], controls[:24]]] = 1
    results, _ = world.run(trait="ill", model="logistic", covariates=["age"])
    theirs = glm(world.folder / "all", "ill", ["age", "site"], "firth")
    assert results["test"].to_list()[1:] == ["firth", "firth"]
    assert_allclose(results["beta"][1:], theirs["BETA"][1:], rtol=0.03)
    exact = stats.fisher_exact([[6, 24], [cases.size - 6, controls.size - 24]]).pvalue
    assert results["neg_log_10_p_value"][2] == pytest.approx(-np.log10(exact), abs=0.35)


def test_unbalanced_rare_variants_give_no_false_hits(make_world):
    world = make_world(people=3000, variants=3000)
    world.copies = draw(world.random, np.full(3000, 0.004), 3000)
    world.add(ill=np.arange(3000) < 45)
    runs = (world.run(trait="ill", model="logistic", refit_below=p)[0] for p in (0, 0.01))
    scored, corrected = ((results["neg_log_10_p_value"] > 3).sum() for results in runs)
    assert corrected <= 7 < scored / 2  # Chance gives 3.


def test_a_label_without_cases_does_not_stop_the_fit(world):
    world.add(ward=np.where(np.arange(600) < 30, "children", "adults"))
    world.add(ill=np.where(world["ward"] == "children", 1, world["ill"]))
    task = {"trait": "ill", "model": "logistic", "refit_below": 1}
    shared = world.run(**task, covariates=["ward"])[0]
    world.notes = {}
    own = world.run(**task, site_covariates=["ward"])[0]
    world.samples, world.copies = world.samples[30:], world.copies[:, 30:]
    for results in (shared, own):
        assert_allclose(results["beta"], textbook(world, "logistic", [])[:, 0], atol=1e-4)


@given(st.floats(0, 30), st.integers(5, 10**6))
def test_t_tails(t, freedom):
    expected = -np.log10(2 * stats.t.sf(t, freedom))
    assert t_neg_log_10_p(np.array([t]), freedom)[0] == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    ("t", "freedom", "expected"),
    [(60, 10000, 669.504115), (10000, 500, 1326.705803), (45, 1000000, 441.029591)],
)
def test_t_tails_beyond_a_double(t, freedom, expected):
    """The expected values are integrals of the density, taken to 30 digits."""
    assert t_neg_log_10_p(np.array([t * 1.0]), freedom)[0] == pytest.approx(expected, abs=1e-5)


def test_filters_drop_what_plinks_do(make_world, program):
    world = make_world(people=900, variants=300)
    world.copies = draw(world.random, world.random.uniform(0.03, 0.5, 300), 900)
    world.copies = lose_calls(world.random, world.copies, 0.04)
    _, summary = world.run(min_maf=0.1, max_missing=0.05, min_hwe_p=0.05)
    out = world.folder / "kept"
    command = [program("plink2"), "--bfile", world.paths["a"] / "cohort", "--out", out]
    command += ["--maf", "0.1", "--geno", "0.05", "--hwe", "0.05", "--write-snplist"]
    subprocess.run(command, check=True, capture_output=True)
    dropped = pl.read_csv(world.folder / "job1/a/dropped.tsv", separator="\t")
    kept = out.with_suffix(".snplist").read_text().split()
    assert set(dropped["name"]) == set(world.variants["rsid"]) - set(kept)
    assert summary["dropped_at_sites"]["a"] == dict(dropped["reason"].value_counts().rows())
    assert set(dropped["reason"]) == {"low_maf", "many_missing", "hardy_weinberg"}


def test_imputed_vcfs_are_tested_by_dosage_and_dropped_by_quality(world, library):
    library("cyvcf2")
    dosages = world.copies * 0.875 + 0.125
    dosages[7] = world.copies[7] * 0.625 + 0.25
    for site, path in world.write().items():
        here = world["site"] == site
        (path / "cohort.bed").unlink()
        lines = ["##fileformat=VCFv4.2", '##FORMAT=<ID=DS,Number=1,Type=Float,Description="">']
        names = [f"0_{name}" for name in world["IID"][here]]
        lines.append("\t".join(["#CHROM\tPOS\tID\tREF\tALT\tQUAL\tFILTER\tINFO\tFORMAT", *names]))
        for at, row in enumerate(dosages[:, here]):
            lines.append("\t".join([f"chr1\t{at + 1}\t.\tA\tG\t.\t.\t.\tDS", *map(str, row)]))
        (path / "cohort.vcf").write_text("\n".join(lines) + "\n")
    results, summary = world.run(world.paths, min_info=0.5)
    agree(results, textbook(world, "linear", [], np.delete(dosages, 7, axis=0)))
    assert summary["dropped_at_sites"]["c"] == {"low_info": 1}


def test_other_builds_stop_the_study_unless_it_matches_by_rsid(world):
    paths = world.write()
    moved = world.variants.with_columns(pl.col("position") + 1234)
    moved.write_csv(paths["c"] / "cohort.bim", separator="\t", include_header=False)
    with pytest.raises(FedqError, match="different genome builds"):
        world.run(paths)
    agree(world.run(paths, match="rsid")[0], textbook(world, "linear", []))


def test_memory_does_not_grow_with_the_genotype_file(make_world):
    peaks = []
    for variants in (400, 400, 3000):  # The first run pays for the imports.
        world = make_world(people=9000, variants=variants)
        paths = world.write()
        world.folder /= f"run{len(peaks)}"
        tracemalloc.start()
        world.federation().run(world.job(), paths)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < (paths["a"] / "cohort.bed").stat().st_size
