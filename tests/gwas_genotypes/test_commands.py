"""The installed command, with real processes and a real broker."""

import json
import re
import shlex
import sys
from pathlib import Path

import polars as pl
import pytest

from fedq.errors import MissingExtraError
from fedq.gwas.genotypes.sets import open_genotypes
from fedq.gwas.settings import GwasTask
from fedq_scenarios.bench.regression_peer import measure
from fedq_scenarios.demos.gwas import COHORTS
from support.command import fedq

PAGE = (Path(__file__).parents[2] / "docs" / "gwas-genotypes.md").read_text()


def example(language):
    return re.search(f"```{language}\n(.*?)```", PAGE, re.S)[1]


def test_the_manuals_example(make_world):
    world = make_world(variants=300, sites=("north", "south", "west"))
    world.add(disease=world["ill"])
    world.write()
    (world.folder / "gwas.toml").write_text(example("toml"))
    check, run = (
        fedq(*shlex.split(line)[1:], cwd=world.folder) for line in example("sh").splitlines()
    )
    assert "People analysed: 200" in check.stdout
    task = {"trait": "disease", "model": "logistic", "covariates": ["age", "sex"], "pcs": 4}
    assert "300 variants from 3 sites" in run.stdout
    unmasked, _ = world.run(**task)
    results = pl.read_csv(world.folder / "study/results.tsv", separator="\t")
    assert results["beta"].to_list() == pytest.approx(unmasked["beta"].to_list(), abs=1e-9)
    assert json.loads((world.folder / "study/summary.json").read_text())["variants"] == 300


def test_check_will_not_write_over_a_sites_files(world):
    folder = world.write()["a"]
    (job := world.folder / "gwas.toml").write_text(example("toml"))
    over = "--dropped", folder / "samples.tsv"
    assert "would overwrite" in fedq("gwas", "check", folder, "--job", job, *over, ok=False).stderr


def test_the_manual_names_every_setting():
    assert [name for name in GwasTask.__struct_fields__ if f"`{name}`" not in PAGE] == []


def test_the_demos_signal_is_found_only_together(tmp_path):
    done = fedq("demo", "gwas", "--out", tmp_path / "demo")
    assert not done.stderr
    hits = re.findall(r"^(\w+) +[\d,]+ .*e-\d+ +(\w+)$", done.stdout, re.M)
    assert dict(hits) == dict.fromkeys(COHORTS, "none") | {"together": "rs3901"}


@pytest.mark.parametrize(("suffix", "module"), [(".vcf", "cyvcf2"), (".pgen", "pgenlib")])
def test_a_plain_install_names_the_extra(world, monkeypatch, suffix, module):
    bed = world.write()["a"] / "cohort.bed"
    bed.rename(bed.with_suffix(suffix))
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules, "fedq.gwas.genotypes.vcf", raising=False)
    with pytest.raises(MissingExtraError, match="`genotypes` extra"):
        open_genotypes(bed.parent)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["linear", "logistic"])
def test_the_benchmark_gives_both_programs_the_same_work(tmp_path, program, model):
    program("plink2")
    assert measure(model, 1500, 2000, tmp_path)["speedup"] > 0
    ours = pl.read_csv(tmp_path / "fedq/results.tsv", separator="\t")
    theirs = pl.read_csv(next(tmp_path.glob("plink.*.glm.*")), separator="\t")
    both = ours.join(theirs, left_on="rsid", right_on="ID")
    assert both.height == 2000
    assert both.select(pl.corr("p_value", "P")).item() > 0.99
