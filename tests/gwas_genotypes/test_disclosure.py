"""The rules that sites enforce, against studies that break them; and studies that are cut short."""

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace as amend
from numpy.testing import assert_allclose

from fedq.contract import StudyContext, Unanswered, decode
from fedq.errors import FedqError, Rejected
from fedq.gwas.census.lists import Census
from fedq.gwas.meta.sums import FIXED
from fedq.gwas.regression import data as regression_data
from fedq.gwas.regression.steps import META, Matrix, Request
from fedq.gwas.wire import pack_bits
from fedq.kinds import open_participant, open_study
from fedq_scenarios.generated.genotypes import MISSING

LOGISTIC = {"trait": "ill", "model": "logistic", "covariates": ["age"]}


class Paused:
    """An honest study, stopped at a question so that a test can ask another."""

    def __init__(self, world, name, **task):
        self.job, self.federation, self.paths = world.job(**task), world.federation(), world.write()
        self.sites = self.open_sites()
        profiles = {site: each.profile for site, each in self.sites.items()}
        self.study = open_study(StudyContext(self.job, profiles))
        self.question = next(self.study)
        while self.question.name != name:
            self.question = self.study.send(self.federation.ask(self.question, self.sites))

    def open_sites(self):
        contexts = (self.federation.context(self.job, *each) for each in self.paths.items())
        return {context.name: open_participant(context) for context in contexts}

    @property
    def request(self):
        return decode(self.question.payload, Request)

    def ask(self, name=None, step=None, site="a", **changes):
        request = amend(self.request, step=amend(self.request.step, **step or {}), **changes)
        return self.sites[site].answer(name or self.question.name, request.encode())

    def refuses(self, reason, *arguments, **changes):
        with pytest.raises(Rejected, match=reason):
            self.ask(*arguments, **changes)


def test_rare_variants_stay_at_their_sites_whatever_the_study_asks(world):
    at_a = np.flatnonzero(world["site"] == "a")
    world.copies[1:3, at_a] = [[0], [1]]
    world.copies[1:3, at_a[:2]] = 2
    results, summary = world.run()
    assert {"rs2", "rs3"}.isdisjoint(results["rsid"])
    assert summary["withheld"] == {"too_few_sites": 2}
    assert summary["dropped_at_sites"]["a"] == {"few_carriers": 2}
    paused = Paused(world, "start")
    census = amend(decode(paused.request.census, Census), summed=pack_bits(np.ones(40, bool)))
    paused.refuses("too_few_holders", census=census.encode())
    with pytest.raises(FedqError, match="min_carriers"):
        world.job(min_carriers=1)


def test_the_trait_of_someone_with_a_missing_call_is_in_no_sum(world):
    world.copies[4:6, [0, 3]] = [[MISSING, MISSING], [0, 2]]
    trait, sums = world["y"], []
    for shift in (0, 1):
        world.add(y=trait + shift * (np.arange(600) == 0) - shift * (np.arange(600) == 3))
        sums.append(world.run()[0]["beta"])
        world.notes = {}
    assert sums[0][4] == pytest.approx(sums[1][4], abs=1e-10)
    assert sums[0][5] != pytest.approx(sums[1][5], abs=1e-10)


@pytest.mark.parametrize("method", ["pooled", "meta"])
def test_a_rerun_cannot_change_a_variants_holders(make_world, method):
    world = make_world(sites="abcd")
    at_d = np.flatnonzero(world["site"] == "d")
    world.copies[1, at_d] = np.arange(at_d.size) < 4
    assert world.run()[0]["n_sites"].min() == 4
    results, summary = world.run(trait="Y", min_carriers=5, method=method)
    assert summary["withheld"] == {"released_with_other_sites": 1}
    assert "rs2" not in results["rsid"]
    with pytest.raises(FedqError, match="earlier job summed"):
        world.run({site: world.paths[site] for site in "abc"}, method=method)


def test_sites_check_their_own_records_of_holders(make_world):
    world = make_world(sites="abcd")
    world.run()
    remembered, world.notes = world.notes, {}
    world.samples = world.samples.filter(keep := world["site"] != "d")
    world.copies = world.copies[:, keep]
    paused = Paused(world, "start")
    world.notes["a"].update(remembered["a"])
    paused.refuses("holders_changed")


@pytest.mark.parametrize("method", ["pooled", "meta"])
@pytest.mark.parametrize("corrected", ["y", "age", "call", "alleles"])
def test_a_rerun_after_one_record_is_corrected_needs_the_operator(world, method, corrected):
    task = {"method": method, "covariates": ["age"]}
    world.run(**task)
    world.add(unused=world["y"])
    world.run(**task)
    if corrected == "call":
        world.copies[3, 0] = (world.copies[3, 0] + 1) % 3
    elif corrected != "alleles":
        world.add(**{corrected: world[corrected] + (np.arange(600) == 0)})
    paths = world.write()
    if corrected == "alleles":
        rows = [line.split() for line in (paths["a"] / "cohort.bim").read_text().splitlines()]
        swapped = ("\t".join([*row[:4], row[5], row[4]]) + "\n" for row in rows)
        (paths["a"] / "cohort.bim").write_text("".join(swapped))
    with pytest.raises(FedqError, match=r"with other data, at a\. "):
        world.run(paths, **task)
    world.federation().run(world.job(**task), paths, release_again=True)
    world.run(paths, **task)


def test_a_job_cannot_make_one_site_alone_read_its_columns_another_way(world):
    world.add(y=np.where(np.arange(600) == 1, 7, world["y"]))
    world.run(covariates=["age", "sex"])
    world.run(covariates=["sex", "age"])
    with pytest.raises(FedqError, match=r"with other data, at b\. "):
        world.run(covariates=["age", "sex"], missing=7)


def test_a_covariate_that_one_site_alone_has_cannot_be_added_later(world):
    paths = world.write()
    table = paths["b"] / "samples.tsv"
    table.write_text(table.read_text().replace("age", "batch", 1))
    world.run(paths)
    with pytest.raises(FedqError, match=r"with other site covariates, at b\. "):
        world.run(paths, site_covariates=["batch"])


def test_releasing_again_still_keeps_jobs_twenty_people_apart(world):
    world.run()
    world.add(y=np.where(np.arange(600) == 0, np.nan, world["y"]))
    findings, _ = world.federation().run(world.job(), world.write(), release_again=True)
    assert world.read(findings)[1]["people"] == {"a": 180, "b": 200, "c": 200}


@pytest.mark.parametrize("odd", [1, 2, "outlier"])
def test_a_covariate_that_singles_people_out_is_never_summed(world, odd):
    dose, at_a = world.random.normal(size=600), np.flatnonzero(world["site"] == "a")
    if odd == "outlier":
        dose[0] = 500
    else:
        dose[at_a] = np.arange(at_a.size) < odd
    world.add(dose=dose)
    paused = Paused(world, "scan", covariates=["age", "dose"])
    assert paused.request.shared == ("age",)
    assert paused.request.people["a"] == 200 - (odd == 1)
    paused.refuses("covariate_not_offered", shared=("dose",))


@pytest.mark.parametrize("method", ["pooled", "meta"])
def test_jobs_never_differ_by_a_few_people(world, method):
    world.add(bmi=np.where(np.arange(600) == 0, np.nan, world.random.normal(size=600)))
    assert world.run(method=method)[1]["people"] == {"a": 200, "b": 200, "c": 200}
    for _ in range(2):
        summary = world.run(method=method, covariates=["bmi"])[1]
        assert summary["people"] == {"a": 180, "b": 200, "c": 200}
    assert world.run(method=method)[1]["people"]["a"] == 200


def test_nor_do_jobs_that_run_side_by_side(world):
    world.add(bmi=np.where(np.arange(600) == 0, np.nan, world.random.normal(size=600)))
    paused = Paused(world, "start", covariates=["bmi"])
    world.run()
    paused.refuses("people_near_another_job")


def test_members_must_be_asked_the_same(world):
    paused = Paused(world, "null", **LOGISTIC)
    other = {"coefficients": Matrix.of(np.zeros((1, 1)))}
    assert paused.ask().context == paused.ask(site="b").context != paused.ask(step=other).context
    assert paused.ask().members == {"a", "b", "c"}
    paused.refuses("wrong_people", people={"a": 10**6, "b": 200, "c": 200})
    paused.refuses("wrong_people", people={**paused.request.people, "ghost": 10**6})


def test_a_census_must_have_been_sent_before_its_id_will_do(world):
    paused = Paused(world, "scan")
    paused.refuses("unknown_census", census=bytes(32))
    (kept,) = (paused.federation.folder / "a").glob("census-*")
    kept.write_bytes(b"damaged")
    paused.sites = paused.open_sites()
    paused.refuses("unknown_census")


def test_coefficients_cannot_put_all_weight_on_one_person(world):
    paused = Paused(world, "scan", **LOGISTIC)
    paused.refuses(
        "model_singles_people_out", step={"coefficients": Matrix.of(np.array([[500.0]]))}
    )


def test_questions_are_rationed_even_across_restarts(world):
    paused = Paused(world, "scan", **LOGISTIC)
    for value in (0.01, 0.02, 0.01):
        paused.ask(step={"coefficients": Matrix.of(np.array([[value]]))})
    paused.sites = paused.open_sites()
    paused.refuses("too_many_questions")


@pytest.mark.parametrize(
    ("task", "name"),
    [({}, "refit"), ({}, "ancestry"), ({}, META + FIXED), ({"method": "meta"}, "scan")],
)
def test_only_the_jobs_own_questions_are_answered(world, task, name):
    with pytest.raises(Rejected, match="unknown_question"):
        Paused(world, "meta-variants" if task else "variants", **task).sites["a"].answer(name, b"")


@pytest.mark.parametrize(
    "step",
    [
        {"span": (0, 41)},
        {"span": (5, 5)},
        {"listed": bytes(8)},
        {"listed": b"odd"},
        {"whitening": Matrix.of(np.full((1, 1), np.nan))},
        {"whitening": Matrix((1, 10**9), b"")},
        {"whitening": Matrix.of(np.full((1, 1), 1e30))},
        {"coefficients": Matrix()},
    ],
)
def test_malformed_steps_are_declined(world, step):
    Paused(world, "scan", **LOGISTIC).refuses("malformed|out_of_range", step=step)


def test_ancestry_needs_enough_people_variants_and_holders(make_world):
    world = make_world(variants=200, sites="abcd")
    world.copies[0, world["site"] == "d"] = 0
    paused = Paused(world, "ancestry", pcs=2)
    paused.refuses("ancestry_too_revealing", people={"a": 150, "b": 1, "c": 1, "d": 1})
    for slots, reason in ((np.arange(1, 6), "too_revealing"), (np.arange(99), "too_few_holders")):
        step = paused.request.step.at(slots, np.zeros((slots.size, 12)))
        paused.refuses(reason, step=msgspec.structs.asdict(step))
    with pytest.raises(FedqError, match="needs 750 people, and there are 600"):
        world.run(pcs=40)


@pytest.mark.parametrize("method", ["pooled", "meta"])
def test_sites_restarted_before_every_question_count_their_calls_once(
    make_world, method, monkeypatch
):
    world, passes, measure = make_world(variants=200), [], regression_data.measure
    task = {**LOGISTIC, "pcs": 1, "method": method, "match": "rsid"}
    expected, _ = world.run(**task)
    monkeypatch.setattr(regression_data, "measure", lambda *a: passes.append(1) or measure(*a))
    paused = Paused(world, "variants", **task)
    with pytest.raises(StopIteration) as stop:
        while True:
            paused.question = paused.study.send(
                paused.federation.ask(paused.question, paused.open_sites())
            )
    assert world.read(stop.value.value)[0].equals(expected)
    assert len(passes) == 3


def test_data_that_changes_during_a_study_stops_the_site(world):
    paused = Paused(world, "scan")
    world.add(y=world["y"] + (np.arange(600) == 0))
    world.write()
    with pytest.raises(FedqError, match="changed in the middle"):
        paused.open_sites()


@pytest.mark.parametrize(("method", "name"), [("pooled", "start"), ("meta", META + FIXED)])
def test_a_study_re_forms_without_a_site_that_never_uploaded(make_world, method, name):
    world = make_world(sites="abcd")
    paused = Paused(world, name, method=method)
    paused.sites["a"].answer(name, paused.question.payload)
    question = paused.study.send(Unanswered({"d": "absent"}))
    with pytest.raises(StopIteration) as stop:
        while True:
            question = paused.study.send(paused.federation.ask(question, paused.sites))
    results, summary = world.read(stop.value.value)
    assert summary["missing_sites"] == {"d": "absent"}
    world.notes = {}
    expected, _ = world.run({site: world.paths[site] for site in "abc"}, method=method)
    assert_allclose(results["beta"], expected["beta"], atol=1e-10)


def test_but_not_once_a_sum_with_that_site_is_open(make_world):
    with pytest.raises(FedqError, match=r"cannot go on without d \(absent\)"):
        Paused(make_world(sites="abcd"), "scan").study.send(Unanswered({"d": "absent"}))
