"""Each rule is tried with a study that lies."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from msgspec.structs import replace as edit

from fedq.contract import StudyContext, Unanswered, decode
from fedq.errors import FedqError, Rejected
from fedq.gwas.census.holders import VOTE_BITS, VOTES_BITS
from fedq.gwas.census.lists import Census, Listing
from fedq.gwas.meta.sums import FIXED, RANDOM, Layout, Request
from fedq.gwas.wire import pack_bits
from fedq.kinds import open_participant, open_study

ALL = pack_bits(np.ones(40, bool))


class Opened:
    """A job whose study has gathered the lists, and is about to ask for its first sum."""

    def __init__(self, consortium, cohorts, forget=False, **settings):
        self.federation, self.job = consortium.federation, consortium.job(**settings)
        self.paths = consortium.paths(cohorts)
        self.sites = {name: self.open(name) for name in self.paths}
        profiles = {name: site.profile for name, site in self.sites.items()}
        self.study = open_study(StudyContext(self.job, profiles))
        lists = self.federation.ask(next(self.study), self.sites)
        if forget:
            bare = {
                n: edit(decode(b, Listing), history=()).encode() for n, b in lists.by_site.items()
            }
            lists = replace(lists, by_site=bare)
        self.question = self.study.send(lists)
        self.request = decode(self.question.payload, Request)
        self.census = decode(self.request.census, Census)

    def open(self, name):
        return open_participant(self.federation.context(self.job, name, self.paths[name]))

    def ask(self, site, **changes):
        census = memoryview(edit(self.census, **changes).encode())
        return self.sites[site].answer(FIXED, edit(self.request, census=census).encode())

    def columns(self, site):
        layout = Layout(FIXED, self.request.span, len(self.sites), self.job.task.random_effects)
        words = self.ask(site).values.reshape(layout.words, -1)
        found = {name: words[column.rows].any(axis=0) for name, column in layout.columns.items()}
        rare = words[-1] % 2**VOTES_BITS >> VOTE_BITS
        return found | {"n": words[-1] >> VOTES_BITS > 0, "rare": rare > 0}

    def finish(self, outcome):
        def rest():
            question = self.study.send(outcome)
            while True:
                try:
                    question = self.study.send((yield question))
                except StopIteration as stop:
                    return stop.value

        return self.federation.drive(rest(), self.sites)


@pytest.fixture
def uneven(consortium, cohort):
    """c lacks the last variant."""
    return Opened(consortium, [cohort(0), cohort(1), cohort(2)[:39]])


def test_a_variant_with_too_few_holders_is_refused(uneven):
    with pytest.raises(Rejected, match="too_few_holders"):
        uneven.ask("a", summed=ALL)


def test_a_holder_cannot_be_invented(uneven):
    members = uneven.census.members
    claimed = edit(members["c"], held=ALL, marks=members["a"].marks)
    for forged in ({"c": claimed}, {"c": members["b"]}, {"d": members["b"]}):
        with pytest.raises(Rejected, match="bad_signature"):
            uneven.ask("a", summed=ALL, members=members | forged)


def test_a_column_holder_cannot_be_invented(consortium, cohort):
    opened = Opened(consortium, [cohort(0), cohort(1).drop("N"), cohort(2)])
    members = opened.census.members
    with pytest.raises(Rejected, match="bad_signature"):
        opened.ask("a", members=members | {"b": edit(members["b"], marks=members["a"].marks)})


def test_a_contribution_binds_its_census_scales_and_members(uneven):
    honest = uneven.ask("a")
    assert honest.members == {"a", "b", "c"}
    assert honest.context == uneven.ask("b").context
    assert honest.context != uneven.ask("b", summed=pack_bits(np.arange(40) < 9)).context
    uneven.request = edit(uneven.request, span=edit(uneven.request.span, most_z=20))
    assert honest.context != uneven.ask("b").context


def test_a_scale_that_would_wrap_is_refused(uneven):
    uneven.request = edit(uneven.request, span=edit(uneven.request.span, least_error=-4))
    with pytest.raises(Rejected, match="out_of_range"):
        uneven.ask("a")


def test_a_site_whose_list_has_changed_since_it_signed_refuses(uneven, consortium, cohort):
    consortium.paths([cohort(0)[1:]])
    uneven.sites["a"] = uneven.open("a")
    with pytest.raises(Rejected, match="data_changed"):
        uneven.ask("a")


def test_a_restarted_site_answers_the_sum_first_and_alike(uneven):
    before = uneven.ask("a")
    uneven.sites["a"] = uneven.open("a")
    assert np.array_equal(uneven.ask("a").values, before.values)


def test_a_damaged_question_is_only_rejected(uneven):
    payload, random = uneven.question.payload, np.random.default_rng(0)
    rejected = 0
    for at in range(len(payload)):
        damaged = payload[:at] + random.bytes(1) + payload[at + 1 :]
        try:
            uneven.sites["a"].answer(FIXED, damaged)
        except Rejected:
            rejected += 1
    assert rejected > len(payload) * 0.9


def test_each_column_needs_its_own_holders(consortium, cohort):
    cohorts = [cohort(seed).with_columns(A2=pl.lit("T"), EAF=0.1) for seed in range(5)]
    cohorts = [c[: 40 if seed < 2 else 10 * (5 - seed)] for seed, c in enumerate(cohorts)]
    settings = {"min_size": 2, "random_effects": True, "palindromes": "strand"}
    sent = Opened(consortium, cohorts, **settings).columns("a")
    holders = np.repeat([5, 4, 3, 2], 10)
    assert all(sent[name].all() for name in ("weight", "n", "frequency", "rare"))
    assert (sent["chi2"] == (holders >= 3)).all()
    assert (sent["weight2"] == (holders >= 5)).all()

    cohorts[1] = cohorts[1].drop("N", "EAF")
    sent = Opened(consortium, cohorts, **settings).columns("a")
    assert not sent["n"].any()
    assert (sent["frequency"] == (holders >= 3)).all()
    assert (sent["rare"] == (holders >= 3)).all()


def test_columns_that_were_not_summed_are_blank_and_counted(consortium, cohort):
    cohorts = [cohort(0), cohort(1), cohort(2), cohort(3).drop("N", "EAF")]
    table, summary = consortium.run(cohorts, random_effects=True)
    mean = np.mean([cohort["EAF"] for cohort in cohorts[:3]], axis=0)
    assert table["effect_allele_frequency"].to_numpy() == pytest.approx(mean)
    assert table["n"].null_count() == table["random_beta"].null_count() == 40
    assert summary["withheld_columns"] == {"n": 40, "random_beta": 40}


def test_a_variant_with_few_carriers_is_not_listed(consortium, cohort):
    rare = cohort(0).with_columns(EAF=cohort(0)["EAF"].scatter([0, 1], [2 / 2000, 3 / 2000]))
    table, _ = consortium.run([rare, cohort(1), cohort(2)])
    assert table["rsid"][0] == "rs2"
    with pytest.raises(FedqError, match="min_carriers"):
        consortium.job(min_carriers=1)


def with_rare_variants(cohort, size, deviation=1.0):
    """1,000 people, in whom the first variants have 1, 2, 4 and 10 copies."""
    copies = np.r_[1, 2, 4, 10, np.linspace(100, 1000, size - 4)]
    error = deviation / np.sqrt(copies * (1 - copies / 2000))
    return cohort(0, size).with_columns(EAF=copies / 2000, SE=error, N=1000)


@pytest.mark.parametrize("size", [40, 300])
@pytest.mark.parametrize("deviation", [0.1, 1, 30])
@pytest.mark.parametrize(("lacks", "first"), [(["EAF"], 3), (["N"], 5), (["EAF", "N"], 5)])
def test_rare_variants_stay_whatever_a_file_lacks(
    consortium, cohort, size, deviation, lacks, first
):
    bare = with_rare_variants(cohort, size, deviation).drop(lacks)
    table, _ = consortium.run([bare, cohort(1, size), cohort(2, size)])
    first = 3 if deviation == 0.1 else first  # So small an SE takes many copies.
    assert table["rsid"].to_list() == [f"rs{number}" for number in range(first, size + 1)]


def test_without_n_an_odds_ratios_standard_error_counts_copies(consortium, cohort):
    bare = with_rare_variants(cohort, 40, 2).drop("N").with_columns(pl.col("BETA").exp())
    table, _ = consortium.run([bare.rename({"BETA": "OR"}), cohort(1), cohort(2)])
    assert table["rsid"][0] == "rs3"


def test_a_site_can_state_the_n_that_its_file_lacks(consortium, cohort):
    cohorts = [with_rare_variants(cohort, 40).drop("N"), cohort(1), cohort(2)]
    consortium.run(cohorts)
    assert (consortium.folder / "a" / "dropped.tsv").read_text().count("rare_without_n") == 4
    consortium.federation.notes.clear()
    (consortium.folder / "a.tsv.columns.toml").write_text("n = 1000")
    assert consortium.run(cohorts)[0]["rsid", "n"].row(0) == ("rs3", 3003)
    (consortium.folder / "a.tsv.columns.toml").write_text("n = 1001")
    with pytest.raises(FedqError, match="with other data, at a"):
        consortium.run(cohorts)


def test_random_effects_need_five_holders_and_take_one_variance(consortium, cohort):
    opened = Opened(consortium, [*map(cohort, range(4)), cohort(4)[:39]], random_effects=True)

    def ask(between):
        payload = edit(opened.request, between=np.array(between, float).data).encode()
        return opened.federation.ask(
            replace(opened.question, name=RANDOM, payload=payload), opened.sites
        )

    assert set(ask([0.1] * 40).missing.values()) == {"too_few_holders"}
    assert set(ask([-0.1] * 40).missing.values()) == {"malformed"}
    for _ in range(2):
        assert ask([0.1] * 20 + [0] * 20).values.any()
    assert ask([0] * 20 + [0.2] * 19 + [0]).values.any()
    assert set(ask([0.2] + [0] * 39).missing.values()) == {"between_study_variance_changed"}


def test_random_effects_must_be_in_the_job(uneven):
    with pytest.raises(Rejected, match="unknown_question"):
        uneven.sites["a"].answer(RANDOM, uneven.question.payload)


@pytest.fixture
def four(cohort):
    """A filter at 0.05 takes the first variant from d alone."""
    rare = cohort(3).with_columns(EAF=cohort(3)["EAF"].scatter(0, 0.02))
    return [cohort(0), cohort(1), cohort(2), rare]


@pytest.mark.parametrize("filters", [(0, 0.05), (0.05, 0)])
def test_a_rerun_withholds_variants_whose_holders_would_change(consortium, four, filters):
    consortium.run(four, min_maf=filters[0])
    table, summary = consortium.run(four, min_maf=filters[1])
    assert "rs1" not in table["rsid"]
    assert summary["withheld"] == {"released_with_other_sites": 1}
    assert consortium.run(four, min_maf=filters[0])[0].height == 40


@pytest.mark.parametrize(
    ("change", "settings", "reason"),
    [
        (list, {"min_maf": 0.05}, "holders_changed"),
        (lambda four: four[:3], {}, "holders_changed"),
        (lambda four: [*four, four[0]], {}, "holders_changed"),
        (lambda four: [*four[:3], four[3].drop("EAF")], {}, "holders_changed"),
        (list, {"match": "rsid"}, "holders_changed"),
        (list, {"genomic_control": "sites"}, "genomic_control_changed"),
    ],
)
def test_a_study_that_ignores_earlier_jobs_is_refused(consortium, four, change, settings, reason):
    consortium.run(four)
    with pytest.raises(Rejected, match=reason):
        Opened(consortium, change(four), forget=True, **settings).ask("a")


def test_a_palindrome_is_never_released_with_the_other_sign(consortium, cohort):
    cohorts = [cohort(seed).with_columns(A2=pl.lit("T"), EAF=0.3) for seed in range(3)]
    consortium.run(cohorts, palindromes="strand")
    with pytest.raises(Rejected, match="holders_changed"):
        Opened(consortium, cohorts, forget=True, palindromes="frequency").ask("a")


def test_a_rerun_with_other_sites_says_why_it_cannot_run(consortium, four):
    consortium.run(four)
    with pytest.raises(FedqError, match=r"(?s)with other sites.* at a, b, c\..*--release-again"):
        consortium.run(four[:3])


def test_a_few_variants_that_a_new_site_lacks_do_not_pass_for_a_result(consortium, four):
    consortium.run(four[:3])
    with pytest.raises(FedqError, match="with other sites"):
        consortium.run([*four[:3], four[3][2:]])


@pytest.mark.parametrize("corrected", ["BETA", "SE", "N", "mapping"])
def test_a_rerun_in_which_one_site_has_changed_is_refused(consortium, four, corrected):
    consortium.run(four)
    if corrected == "mapping":
        (consortium.folder / "b.tsv.columns.toml").write_text('effect = "A2"\nother = "A1"')
    else:
        four[1] = four[1].with_columns(pl.col(corrected) * 2)
    with pytest.raises(FedqError, match=r"with other data, at b\. "):
        consortium.run(four)


def test_releasing_again_frees_one_job_for_one_set_of_holders(consortium, four):
    def freed(cohorts, job):
        federation = replace(consortium.federation, folder=consortium.folder / job)
        findings, _ = federation.run(
            consortium.job(), consortium.paths(cohorts), release_again=True
        )
        return consortium.read(findings)[0]["n_sites"].to_list()

    consortium.run(four[:3])
    assert freed(four, "second") == [4] * 40
    with pytest.raises(FedqError, match="with other sites"):
        freed(four[:3], "second")
    assert consortium.run(four)[0].height == 40
    with pytest.raises(FedqError, match="with other sites"):
        consortium.run(four[:3])
    assert freed(four[:3], "third") == [3] * 40


def test_releasing_again_forgets_no_variant_that_it_leaves_out(consortium, four):
    consortium.run(four)
    three = consortium.paths(four[:3])
    consortium.federation.run(consortium.job(min_maf=0.15), three, release_again=True)
    again = consortium.read(consortium.federation.run(consortium.job(), three)[0])
    common = np.all([(each["EAF"] - 0.5).abs() <= 0.35 for each in four[:3]], axis=0)
    assert again[0].height == common.sum() < 40
    assert again[1]["withheld"] == {"released_with_other_sites": 40 - common.sum()}


def test_a_newer_record_is_refused(consortium, four):
    consortium.federation.notes["a"] = {"gwas/holders/": b"\x63"}
    with pytest.raises(FedqError, match="newer fedq"):
        consortium.run(four)


def test_the_study_goes_on_without_a_site_that_never_uploaded(consortium, four):
    table, summary = consortium.read(Opened(consortium, four).finish(Unanswered({"b": "absent"})))
    assert table["n_sites"].to_list() == [3] * 40
    assert summary["missing_sites"] == {"b": "absent"}


@pytest.mark.parametrize(
    ("outcome", "cause"),
    [
        (Unanswered({"b": "absent"}, released=True), r"b \(absent\).*already been released"),
        (Unanswered({"b": "absent", "c": "left"}), "fewer sites than groups.min_size"),
    ],
)
def test_or_it_says_why_it_cannot(consortium, four, outcome, cause):
    with pytest.raises(FedqError, match=cause):
        Opened(consortium, four).finish(outcome)


def test_fixed_effects_survive_a_site_that_misses_the_second_sum(consortium, cohort):
    opened = Opened(consortium, list(map(cohort, range(5))), random_effects=True)
    assert opened.study.send(opened.federation.ask(opened.question, opened.sites)).name == RANDOM
    with pytest.raises(StopIteration) as stop:
        opened.study.send(Unanswered({"e": "absent"}))
    table, summary = consortium.read(stop.value.value)
    assert table["beta"].null_count() == 0
    assert (table["random_beta"].is_null() == (table["tau2"] > 0)).all()
    assert "e did not answer" in summary["warnings"][0]
