"""Whole commands: real processes, masks and a broker."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from fedq.gwas.faults import Fault
from fedq.gwas.settings import MetaTask
from fedq.gwas.sumstats.dialects import ROLES
from fedq_scenarios.bench.meta_peer import measure
from support.command import fedq

MANUAL = (Path(__file__).parents[2] / "docs" / "gwas.md").read_text()


def test_the_manuals_example(consortium, cohort, tmp_path):
    consortium.paths({name: cohort(seed) for seed, name in enumerate(("north", "south", "west"))})
    job, mapping = re.findall(r"```toml\n(.*?)```", MANUAL, re.S)
    (tmp_path / "meta.toml").write_text(job)
    (tmp_path / "north.tsv.columns.toml").write_text(mapping)
    commands = re.findall(r"^fedq (.*)", MANUAL, re.M)
    check, _ = (fedq(*shlex.split(command), cwd=tmp_path) for command in commands)
    assert re.search(r"effect +A1", check.stdout)
    assert (tmp_path / "north-dropped.tsv").exists()

    assert "Its results are in study." in fedq("status", "study", cwd=tmp_path).stdout

    table = pl.read_csv(tmp_path / "study" / "results.tsv", separator="\t")
    summary = json.loads((tmp_path / "study" / "summary.json").read_text())
    plain, expected = consortium.run([cohort(seed) for seed in range(3)])
    assert table["beta"].equals(plain["beta"])
    assert summary["lambda"] == expected["lambda"]
    assert [name for name in (*table.columns, *expected) if f"`{name}`" not in MANUAL] == []


def test_the_manual_names_every_setting_role_and_reason():
    genotypes_only = Fault.MANY_MISSING, Fault.HARDY_WEINBERG
    reasons = (fault.name.lower() for fault in Fault if fault not in genotypes_only)
    names = (*MetaTask.__struct_fields__, *ROLES, *reasons)
    assert [name for name in names if f"`{name}`" not in MANUAL] == []


def test_hapmap_agrees_with_plink(real_data, program, tmp_path):
    plink, hapmap = program("plink1.9"), real_data / "hapmap3"
    people = pl.read_csv(hapmap / "pheno_simulated.tsv", separator="\t", infer_schema=False)
    reports = {}
    for (site,), own in people.group_by("SITE"):
        own.write_csv(traits := tmp_path / f"{site}.tsv", separator="\t")
        command = [plink, "--bfile", hapmap / "hm3", "--keep", traits, "--pheno", traits]
        command += ["--pheno-name", "B", "--assoc", "--ci", "0.95", "--allow-no-sex"]
        subprocess.run([*command, "--out", tmp_path / site], check=True, capture_output=True)
        reports[site] = tmp_path / f"{site}.assoc"
    command = [plink, "--meta-analysis", *reports.values(), "--out", tmp_path / "plink"]
    subprocess.run(command, check=True, capture_output=True)
    (tmp_path / "job.toml").write_text('[task]\nkind = "gwas-meta"\n')
    sites = [f"--site={site}={path}" for site, path in reports.items()]
    fedq("run", tmp_path / "job.toml", *sites, "--out", tmp_path / "out")

    header, *rows = (line.split() for line in (tmp_path / "plink.meta").read_text().splitlines())
    theirs = pl.DataFrame(rows, header, orient="row").filter(N="3")
    ours = pl.read_csv(tmp_path / "out" / "results.tsv", separator="\t", null_values="NA")
    both = ours.join(theirs, left_on="rsid", right_on="SNP")
    assert both.height == ours.height > 13_000
    # --assoc gives no N. At one site this SNP has one copy among cases and one among controls.
    assert set(theirs["SNP"]) - set(ours["rsid"]) == {"rs6010077"}
    sign = np.where(both["effect_allele"] == both["A1"], 1, -1)
    for column, found, printed in (
        ("OR", np.exp(sign * both["beta"].to_numpy()), {"abs": 5.1e-5}),
        ("P", both["p_value"], {"rel": 5.1e-4}),
        ("Q", both["het_p"], {"abs": 5.1e-5}),
        ("I", both["het_i2"], {"abs": 5.1e-3}),
    ):
        assert list(found) == pytest.approx(both[column].cast(float).to_list(), **printed), column


@pytest.mark.slow
def test_the_benchmark_runs_both_commands_on_the_same_variants(program, tmp_path):
    program("plink1.9")
    assert measure(3, 20_000, tmp_path)["speedup"] > 0
    rows = (line.split() for line in (tmp_path / "plink.meta").read_text().splitlines())
    ours = pl.read_csv(tmp_path / "fedq" / "results.tsv", separator="\t")
    assert set(ours["rsid"]) == {row[2] for row in rows if row[5] == "3"}


def test_min_maf_without_frequencies_says_how_to_get_them(tmp_path):
    (tmp_path / "meta.toml").write_text('[task]\nkind = "gwas-meta"\nmin_maf = 0.01\n')
    (tmp_path / "a.glm").write_text(
        "#CHROM POS REF ALT A1 OBS_CT BETA SE\n1 5 A C C 900 0.1 0.05\n"
    )
    check = fedq("gwas", "check", "a.glm", "--job", "meta.toml", ok=False, cwd=tmp_path)
    assert "no allele frequencies" in check.stderr and "cols=+a1freq" in check.stderr
