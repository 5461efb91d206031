import re

import polars as pl
import pytest

from fedq import FedqError, run_scenario


def hit(score, **cells):
    return {"neg_log_10_p_value": score, "p_value": f"1e-{score}", **cells}


def test_a_real_meta_analysis(tmp_path, report):
    scenario = {
        "job": {"task": {"kind": "gwas-meta"}},
        "sites": [{"name": "cohort", "count": 3, "rows": 2000}],
        "generated": {"features": 500},
    }
    summary = run_scenario(scenario, tmp_path).summary
    page, results = report(tmp_path), pl.read_csv(tmp_path / "results.tsv", separator="\t")
    assert page.cards["Inflation"] == f"λ = {summary['lambda']:.3f}"
    assert page.cards["Significant"] == str(summary["significant"]) == "1"
    top = page.rows("Top hits")[0]
    assert (top["Position"], top["N"], top["β"]) == ("1:1000", "6,000", f"{results['beta'][0]:.3f}")


def test_one_hit_for_each_locus_strongest_first(tmp_path, write_gwas, report):
    # Neighbouring rows are 100 kb apart, and each chromosome has 1,000.
    changes = {500: hit(12), 503: hit(11), 510: hit(9), 1500: hit(10), 22_999: hit(697)}
    page = report(write_gwas(tmp_path, 23_000, changes))
    hits = page.rows("Top hits")
    assert [row["Variant"] for row in hits[:4]] == ["rs22999", "rs500", "rs1500", "rs510"]
    assert (hits[0]["p"], hits[0]["Position"]) == ("1.0e-697", "X:100000000")
    assert page.cards["Significant"] == "5" and len(hits) == 20


def test_a_hit_is_drawn_at_its_chromosome_and_height(tmp_path, write_gwas, report):
    page = report(write_gwas(tmp_path, 23_000, {14_500: hit(10)}))
    (dot,) = page.paths("Manhattan plot", "dots hit")
    x, y = map(float, re.fullmatch(r"M(\d+) (\d+)v0", dot).groups())
    labels = {(t.get("class"), t.text): t for t in page.section("Manhattan plot").iter("text")}
    assert x == pytest.approx(float(labels["middle", "15"].get("x")), abs=2)
    assert y == pytest.approx(float(labels["end", "10"].get("y")) - 4, abs=2)


def test_withheld_counts_and_warnings(tmp_path, write_gwas, report):
    withheld = {"too_few_sites": 1200, "strand_unclear": 34}
    page = report(write_gwas(tmp_path, 50, withheld=withheld, warnings=["Check the builds."]))
    assert [row["Variants"] for row in page.rows("Withheld")] == ["1,200", "34", "0", "0"]
    assert "1,234 withheld" in page.text and "Check the builds." in page.text


def test_variants_without_a_position_or_a_p_value(tmp_path, write_gwas, report):
    nowhere = hit(9, chromosome=None, base_pair_location=None)
    page = report(write_gwas(tmp_path, 50, {3: nowhere, 4: {"neg_log_10_p_value": None}}))
    assert "Not drawn: 2 " in page.text and page.rows("Top hits")[0]["Variant"] == "rs3"


@pytest.mark.parametrize("count", [0, 1, 2])
def test_hardly_any_variants(tmp_path, write_gwas, report, count):
    assert report(write_gwas(tmp_path, count)).cards["Variants"] == str(count)


def test_blank_lines_are_no_variants_and_lost_lines_are_noticed(tmp_path, write_gwas, report):
    path = write_gwas(tmp_path, 50, {40: hit(9)}, variants=50) / "results.tsv"
    lines = path.read_text().splitlines()
    path.write_text("\n".join([*lines[:9], "", *lines[9:], "", ""]))
    page = report(tmp_path)
    assert page.cards["Variants"] == "50" and page.rows("Top hits")[0]["Variant"] == "rs40"
    assert "has changed" not in page.text
    path.write_text("\n".join(lines[:9]))
    assert "has changed: the job wrote 50" in report(tmp_path).text


def test_an_unfinished_study(tmp_path, write_gwas, report):
    (write_gwas(tmp_path, 1, state="unfinished") / "results.tsv").unlink()
    assert "No results" in report(tmp_path).text


def test_variant_names_stay_text(tmp_path, write_gwas, report):
    name = '"<b>x</b>&lt;'
    page = report(write_gwas(tmp_path, 50, {3: hit(9, rsid=name, effect_allele="<DEL>")}))
    top = page.rows("Top hits")[0]
    assert (top["Variant"], top["Effect / other"]) == (name, "<DEL> / G")
    assert name in [text.text for text in page.section("Manhattan plot").iter("text")]


@pytest.mark.parametrize("text", ["", "a\tb\n1\t2\n"])
def test_another_kind_of_file(tmp_path, write_gwas, report, text):
    (write_gwas(tmp_path, 1) / "results.tsv").write_text(text)
    with pytest.raises(FedqError, match="not a GWAS result"):
        report(tmp_path)


@pytest.mark.parametrize("count", [300_000, pytest.param(10_000_000, marks=pytest.mark.slow)])
def test_many_variants_make_a_small_page(tmp_path, write_gwas, report, count):
    page = report(write_gwas(tmp_path, count, {count - 1: hit(40)}))
    assert page.size < 100_000
    assert page.rows("Top hits")[0]["Variant"] == f"rs{count - 1}"
