import subprocess

import numpy as np
import pytest

from fedq.errors import FedqError
from fedq.gwas.genotypes.blocks import pack
from fedq.tables import read_table
from support.command import fedq
from support.tables import make_job, train

VARIANTS = 30
RANDOM = np.random.default_rng(0)
COPIES = RANDOM.binomial(2, RANDOM.uniform(0.1, 0.9, (VARIANTS, 1)), (VARIANTS, 1800))
EFFECTS = RANDOM.normal(size=VARIANTS)
AGE = RANDOM.normal(50, 10, 1800)
TRAIT = EFFECTS @ COPIES + 0.1 * AGE + RANDOM.normal(0, 0.1, 1800)


def write_site(folder, people, letters="GA", *, swap=False, shift=0, copies=COPIES, trait=TRAIT):
    """Copies are of the first letter. The last variant is a palindrome."""
    folder.mkdir()
    order = np.arange(VARIANTS)[:: -1 if swap else 1]
    calls = (2 - copies if swap else copies)[order][:, people]
    (folder / "g.bed").write_bytes(b"\x6c\x1b\x01" + pack(calls).tobytes())
    pairs = [letters] * (VARIANTS - 1) + ["TA"]
    spelled = (" ".join(pairs[v][:: -1 if swap else 1]) for v in order)
    (folder / "g.bim").write_text(
        "".join(
            f"1 rs{v + 1} 0 {1000 * v + 1 + shift} {p}\n"
            for v, p in zip(order, spelled, strict=True)
        )
    )
    (folder / "g.fam").write_text("".join(f"F p{p} 0 0 1 -9\n" for p in people))
    rows = (f"p{p}\t{trait[p]}\t{AGE[p]}\n" for p in people[::-1])
    (folder / "samples.tsv").write_text("IID\ty\tage\n" + "".join(rows))
    return folder


def write_sites(folder, **more):
    a, b, c = np.split(np.arange(1800), 3)
    return {
        "a": write_site(folder / "a", a, **more),
        "b": write_site(folder / "b", b, swap=True, **more),
        "c": write_site(folder / "c", c, "CT", **more),
    }


def test_effects_are_recovered_across_allele_orders_and_strands(federation, tmp_path):
    paths = write_sites(tmp_path)
    model = train(federation, make_job("linear", task={"palindromes": "strand"}), paths).model
    _, *rows = (line.split() for line in model.score_file().splitlines())
    assert [row[:2] for row in rows[:2]] == [["rs1", "G"], ["rs2", "G"]]
    np.testing.assert_allclose([float(row[2]) for row in rows], EFFECTS, atol=0.03)
    predicted = model.predict(paths["c"])
    assert predicted["IID"][0] == "p1200"
    np.testing.assert_allclose(predicted["prediction"], TRAIT[1200:], atol=0.5)


@pytest.mark.parametrize("kind", ["linear", "logistic"])
def test_plink2_scores_as_fedq_predicts(federation, tmp_path, program, kind):
    paths = write_sites(
        tmp_path, trait=TRAIT if kind == "linear" else 1 + (np.median(TRAIT) < TRAIT)
    )
    model = train(federation, make_job(kind, task={"features": []}), paths).model
    assert len(model.schema.variants.keys) == VARIANTS - 1
    model.save(tmp_path)
    (tmp_path / "w.tsv").write_text(fedq("score-file", tmp_path, "--genotypes", paths["c"]).stdout)
    score = ["--score", "w.tsv", "header", "cols=+scoresums"]
    subprocess.run(
        [program("plink2"), "--bfile", "c/g", "--memory", "700", *score],
        cwd=tmp_path,
        check=True,
        capture_output=True,
    )
    (paths["c"] / "samples.tsv").unlink()
    *_, ours = model.predict(paths["c"]).values()
    ours = ours if kind == "linear" else np.log(ours / (1 - ours))
    assert np.ptp(ours - read_table(tmp_path / "plink2.sscore").numbers("SCORE1_SUM")) < 1e-3
    assert ours.std() > 1


def test_under_dp_nothing_exact_is_summed(federation, tmp_path):
    paths = write_sites(tmp_path)
    assert train(federation, make_job("linear", dp=True), paths).metrics(paths["b"])["r2"] > 0.6
    assert not any("exact" in name for name in federation.asked)
    assert sum("noised" in name for name in federation.asked) <= 3


def test_another_build_is_named(federation, tmp_path):
    paths = write_sites(tmp_path) | {"d": write_site(tmp_path / "d", np.arange(99), shift=7)}
    with pytest.raises(FedqError, match="d shares 0 of 29"):
        federation.run(make_job("linear"), paths)


def test_variants_that_one_person_carries_are_not_listed(federation, tmp_path):
    copies = COPIES.copy()
    copies[:10] = np.arange(1800) % 600 == np.arange(10)[:, None]
    paths = write_sites(tmp_path, copies=copies)
    assert train(federation, make_job("linear"), paths).model.schema.variants.names[0] == "rs11"
    with pytest.raises(FedqError, match="single people carry"):
        federation.run(make_job("linear", dp=True), paths)


def test_plinks_missing_code_is_not_taken_for_a_trait(federation, tmp_path):
    paths = write_sites(tmp_path, trait=np.where(np.arange(1800) == 5, -9, TRAIT))
    with pytest.raises(FedqError, match="code for missing"):
        federation.run(make_job("linear"), paths)
