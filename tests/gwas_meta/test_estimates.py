import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from scipy import stats

from fedq.errors import FedqError
from fedq.gwas import variants
from fedq.gwas.meta import site as meta_site

SWAPPED = {"A1": "A2", "A2": "A1", "BETA": -pl.col("BETA"), "EAF": 1 - pl.col("EAF")}
COMPLEMENT = pl.col("A1", "A2").replace(list("ACGT"), list("TGCA"))


def stacked(cohorts, *names):
    return (np.array([cohort[name] for cohort in cohorts]) for name in names)


def close(column, expected, rel=1e-9, absolute=0):
    assert column.cast(float).to_numpy() == pytest.approx(expected, rel=rel, abs=absolute)


def test_fixed_and_random_effects_follow_their_formulas(consortium, cohort, monkeypatch):
    monkeypatch.setattr(variants, "BLOCK_VARIANTS", 16)
    monkeypatch.setattr(meta_site, "BLOCK_VARIANTS", 7)
    cohorts = [cohort(seed) for seed in range(6)]
    table, summary = consortium.run(cohorts, random_effects=True)

    beta, error, frequency, n = stacked(cohorts, "BETA", "SE", "EAF", "N")
    weight = error**-2
    mean = np.average(beta, 0, weight)
    q = (weight * (beta - mean) ** 2).sum(0)
    z = mean * np.sqrt(weight.sum(0))
    close(table["beta"], mean)
    close(table["standard_error"], weight.sum(0) ** -0.5)
    close(table["p_value"], 2 * stats.norm.sf(abs(z)))
    close(table["effect_allele_frequency"], np.average(frequency, 0, n))
    close(table["n"], n.sum(0))
    close(table["het_q"], q)
    close(table["het_i2"], 100 * np.maximum(1 - 5 / q, 0))
    close(table["het_p"], stats.chi2.sf(q, 5))
    assert summary["lambda"] == pytest.approx(np.median(z**2) / 0.454936, rel=1e-3)

    between = np.maximum(q - 5, 0) / (weight.sum(0) - (weight**2).sum(0) / weight.sum(0))
    assert 0 < np.count_nonzero(between) < len(between)
    weight = 1 / (error**2 + between)
    close(table["tau2"], between)
    close(table["random_beta"], np.average(beta, 0, weight))
    close(table["random_standard_error"], weight.sum(0) ** -0.5)


@pytest.mark.parametrize("units", [1e-15, 1e15, np.logspace(-12, 12, 40)])
def test_the_traits_units_cost_no_precision(consortium, cohort, units):
    cohorts = [cohort(seed) for seed in range(5)]
    scaled = [c.with_columns(BETA=c["BETA"] * units, SE=c["SE"] * units) for c in cohorts]
    table, _ = consortium.run(scaled, random_effects=True)
    consortium.federation.notes.clear()
    plain, _ = consortium.run(cohorts, random_effects=True)
    for name in ("beta", "standard_error", "random_beta"):
        close(table[name], plain[name].to_numpy() * units, rel=1e-8)
    close(table["het_q"], plain["het_q"].to_numpy())


@pytest.mark.parametrize(
    "change",
    [
        lambda c: c.with_columns(**SWAPPED),
        lambda c: c.with_columns(COMPLEMENT),
        lambda c: c.with_columns(**SWAPPED).with_columns(COMPLEMENT),
        lambda c: c.with_columns(pl.col("A1", "A2").str.to_lowercase(), CHR=pl.lit("chr01")),
        lambda c: c.with_columns(A1=1, A2=3),
        lambda c: c.reverse(),
        lambda c: pl.concat([c, c.with_columns(**SWAPPED)]),
        lambda c: c.drop("CHR", "BP"),
        lambda c: c.with_columns(SNP=pl.format("chr1:{}:G:A", "BP")).drop("CHR", "BP"),
    ],
)
def test_one_sites_spelling_does_not_change_the_result(consortium, cohort, change):
    plain, _ = consortium.run([cohort(0), cohort(1), cohort(2)])
    consortium.federation.notes.clear()
    table, _ = consortium.run([cohort(0), change(cohort(1)), cohort(2)])
    assert_frame_equal(table.drop("p_value"), plain.drop("p_value"), rel_tol=1e-12)


def test_a_few_positions_among_rsids_do_not_cost_the_rest(consortium, cohort):
    mixed = cohort(0).with_columns(SNP=cohort(0)["SNP"].scatter(0, "1:1000")).drop("CHR", "BP")
    assert consortium.run([mixed, cohort(1), cohort(2)])[0].height == 39


def test_sites_with_different_variants(consortium, cohort):
    cohorts = [cohort(0)[:30], cohort(1)[5:], cohort(2), cohort(3).gather_every(2)]
    table, summary = consortium.run(cohorts)
    weight = pl.col("SE") ** -2
    expected = pl.concat(cohorts).group_by("BP")
    expected = expected.agg(pl.len(), beta=(weight * pl.col("BETA")).sum() / weight.sum())
    expected = expected.filter(pl.col("len") >= 3).sort("BP")
    assert table["base_pair_location"].to_list() == expected["BP"].to_list()
    assert table["n_sites"].to_list() == expected["len"].to_list()
    close(table["beta"], expected["beta"].to_numpy())
    assert summary["withheld"] == {"too_few_sites": 40 - table.height}


def with_palindrome(cohort, first, second, frequency):
    row = cohort[:1].with_columns(SNP=pl.lit("rs999"), BP=pl.col("BP") - 1, BETA=0.25)
    return pl.concat([row.with_columns(A1=pl.lit(first), A2=pl.lit(second), EAF=frequency), cohort])


def test_on_a_shared_strand_palindromes_keep_their_letters(consortium, cohort):
    cohorts = [with_palindrome(cohort(seed), "A", "T", f) for seed, f in enumerate((0.3, 0.5, 0.7))]
    table, summary = consortium.run(cohorts)
    assert summary["palindromes"] == "strand"
    assert table.select("effect_allele", "beta").row(0) == ("A", pytest.approx(0.25))


def test_a_palindrome_whose_frequencies_contradict_the_strand_is_withheld(consortium, cohort):
    cohorts = [
        with_palindrome(cohort(seed), *pair, 0.1) for seed, pair in enumerate(("AT", "AT", "TA"))
    ]
    table, summary = consortium.run(cohorts)
    assert "rs999" not in table["rsid"]
    assert summary["withheld"] == {"frequency_contradicts_strand": 1}


@pytest.mark.parametrize("letters", ["AT", "TA", "CG", "GC"])
@pytest.mark.parametrize("frequency", [0.1, 0.7])
def test_across_strands_palindromes_go_by_frequency(consortium, cohort, letters, frequency):
    a, b, c = (with_palindrome(cohort(seed), *letters, frequency) for seed in range(3))
    table, summary = consortium.run([a, b, c.with_columns(COMPLEMENT)])
    assert summary["palindromes"] == "frequency"
    found = table.select("effect_allele", "beta", "effect_allele_frequency").row(0)
    assert found == (letters[0], pytest.approx(0.25), pytest.approx(frequency))


@pytest.mark.parametrize(("setting", "frequency"), [("frequency", 0.45), ("drop", 0.1)])
def test_palindromes_that_cannot_be_lined_up_are_withheld(consortium, cohort, setting, frequency):
    cohorts = [with_palindrome(cohort(seed), "C", "G", frequency) for seed in range(3)]
    table, summary = consortium.run(cohorts, palindromes=setting)
    assert (table.height, summary["withheld"]) == (40, {"strand_unclear": 1})


def test_genomic_control(consortium, cohort):
    cohorts = [cohort(seed) for seed in range(3)]
    table, summary = consortium.run(cohorts, genomic_control="both")
    beta, error = stacked(cohorts, "BETA", "SE")
    weight = error**-2 / (np.median((beta / error) ** 2, axis=1, keepdims=True) / 0.4549364231)
    mean = np.average(beta, 0, weight)
    second = max(np.median(mean**2 * weight.sum(0)) / 0.4549364231, 1)
    close(table["beta"], mean)
    close(table["standard_error"], np.sqrt(second / weight.sum(0)))
    assert summary["genomic_control"] == pytest.approx(second)


def test_genomic_control_of_the_result_brings_lambda_to_one(consortium, cohort):
    _, summary = consortium.run([cohort(seed, 41) for seed in range(3)], genomic_control="result")
    assert summary["genomic_control"] > 2
    assert summary["lambda"] == pytest.approx(1)


def test_filters_drop_rows_at_the_site_and_say_why(consortium, cohort):
    frequencies = cohort(0)["EAF"].scatter([0, 1, 2, 3], [0.995, 0.01, None, 0.5])
    first = cohort(0).with_columns(EAF=frequencies, INFO=pl.Series([1.0] * 40).scatter(3, 0.2))
    table, _ = consortium.run([first, cohort(1), cohort(2)], min_maf=0.01, min_info=0.3)
    assert table.height == 37
    assert (consortium.folder / "a" / "dropped.tsv").read_text().splitlines() == [
        "line\tvariant\treason",
        "2\trs1\tlow_maf",
        "4\trs3\tbad_frequency",
        "5\trs4\tlow_info",
    ]


def test_duplicates_that_disagree_are_both_dropped(consortium, cohort):
    twice = pl.concat([cohort(0), cohort(9)[:1]])
    assert "rs1" not in consortium.run([twice, cohort(1), cohort(2)])[0]["rsid"]


def test_the_same_statistics_at_two_sites_are_flagged(consortium, cohort):
    _, summary = consortium.run([cohort(0), cohort(1), cohort(0).with_columns(**SWAPPED)])
    assert summary["same_statistics"] == [["a", "c"]]
    assert "a and c gave the same statistics" in summary["warnings"][0]


def test_different_builds_stop_the_study_unless_it_matches_by_rsid(consortium, cohort):
    cohorts = [cohort(0), cohort(1), cohort(2), cohort(3).with_columns(pl.col("BP") + 5000)]
    with pytest.raises(FedqError, match=r"genome builds.*1:1000 at a,b,c; 1:6000 at d"):
        consortium.run(cohorts)
    table, _ = consortium.run(cohorts, match="rsid")
    assert table["n_sites"].to_list() == [4] * 40


def test_names_stay_text_in_a_spreadsheet(consortium, cohort):
    table, _ = consortium.run([cohort(n, 1).with_columns(SNP=pl.lit("=1+1")) for n in range(3)])
    assert table["rsid"].to_list() == ["'=1+1"]


def test_the_known_faults(consortium, real_data):
    files = [real_data / "edge" / name for name in ("a.txt", "b.txt")]
    table, summary = consortium.run(files, min_size=2)
    found = {
        row[0]: row[1:] for row in table["rsid", "effect_allele", "other_allele", "beta"].rows()
    }
    usual = ("A", "G", pytest.approx(0.1))
    assert found == {
        **dict.fromkeys(("strand", "dupl", "chrx"), usual),
        "swap": ("G", "A", pytest.approx(0.1)),
        "palin": ("A", "T", pytest.approx(0.1)),
        "multi": ("A", "G", pytest.approx(-0.1)),
        "indel": ("GGTTT", "G", pytest.approx(0.1)),
        "tinyp": ("A", "G", pytest.approx(0.8)),
        "smallse": ("A", "G", pytest.approx(4e-5)),
    }
    close(table["standard_error"], np.where(table["rsid"] == "smallse", 1e-5, 0.02) / 2**0.5)
    mantissa, exponent = table.filter(rsid="tinyp")["p_value"][0].split("e")
    assert (round(float(mantissa), 2), exponent) == (1.90, "-697")
    assert summary["position_clashes"] == 1
    assert "build\t1\t5011\tb" in (consortium.folder / "position_clashes.tsv").read_text()
