import statistics

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from structlog.testing import capture_logs

from fedq.contract import RELEASES_FORGOTTEN, Unanswered
from fedq.errors import FedqError, Rejected
from fedq.kinds import open_participant
from fedq.tables import read_table
from fedq.tasks import probes
from fedq.tasks import summaries_exact as exact
from fedq.tasks.levels import bucket
from fedq.tasks.messages import Preparation
from fedq.tasks.network import row_shares
from fedq.tasks.probes import (
    EXACT,
    NOISED,
    Buckets,
    Levels,
    Moments,
    Products,
    Spelling,
    Survey,
    Window,
)
from fedq.tasks.schema import Column, Schema, read_schema
from fedq.tasks.scoring import Scorer
from support.tables import make_job, patients, share_out, train, write_table

encode = msgspec.msgpack.encode


def summaries(start):
    schema = read_schema(start.metadata)
    return {column.name: column for column in (*schema.features, schema.target)}


@settings(max_examples=40)
@given(st.lists(st.lists(st.floats(-1e300, 1e300), min_size=1, max_size=5), min_size=1, max_size=3))
def test_exact_moments_hold_at_any_magnitude(tmp_path_factory, sites):
    path = tmp_path_factory.mktemp("t") / "x.csv"
    words = [exact.moments(read_table(write_table(path, {"x": values})), "x") for values in sites]
    column = exact.read_moments("x", sum(words) * 33)  # As from 99 sites.
    pooled = [value for values in sites for value in values]
    close = {"rel": 1e-12, "abs": 1e-15 * max(map(abs, pooled)) + 1e-322}
    assert column.center == pytest.approx(statistics.mean(pooled), **close)
    if (deviation := statistics.pstdev(pooled)) > 1e-320:
        assert column.scale == pytest.approx(deviation, **close)


@pytest.mark.parametrize(("center", "scale"), [(0, 1e-200), (1e9, 1e-3), (-1e250, 1e249)])
def test_a_features_units_do_not_change_the_model(federation, tmp_path, center, scale):
    columns = patients()
    plain = train(federation, make_job("logistic"), share_out(tmp_path, columns)).model.weights
    federation.notes.clear()
    paths = share_out(tmp_path, columns | {"u": center + scale * columns["u"]})
    scaled = train(federation, make_job("logistic"), paths).model.weights
    np.testing.assert_allclose(scaled["weight"], plain["weight"], atol=1e-4)


def test_noised_scaling_finds_any_magnitude(federation, tmp_path):
    truth = {"ph": (7.4, 0.05), "year": (2000, 10), "tiny": (0, 1e-120), "huge": (-5e90, 1e90)}
    random = np.random.default_rng(0)
    columns = {name: random.normal(*moments, 3000) for name, moments in truth.items()}
    paths = share_out(tmp_path, columns | {"y": patients(3000)["y"]})
    found = summaries(federation.run(make_job("logistic", dp=True), paths)[0])
    for name, (center, scale) in truth.items():
        assert abs(found[name].center - center) < scale / 2
        assert 0.5 < found[name].scale / scale < 2
    assert set(federation.asked) == {NOISED}
    assert len(federation.asked) <= 3


def test_a_target_that_the_noise_hides_is_looked_for_again(federation, tmp_path):
    random = np.random.default_rng(0)
    columns = {f"x{i}": random.normal(size=45) for i in range(10)}
    paths = share_out(tmp_path, columns | {"y": random.normal(40_000, 5000, 45)})
    for federation.seed in range(5):
        found = summaries(federation.run(make_job("linear", dp=True), paths)[0])
        assert 20_000 < found["y"].center < 60_000


def test_a_target_that_stays_hidden_is_not_guessed(federation, tmp_path):
    random = np.random.default_rng(0)
    columns = {f"x{i}": random.normal(size=15) for i in range(10)}
    paths = share_out(tmp_path, columns | {"y": random.normal(0, 3000, 15)})
    for federation.seed in range(5):
        with pytest.raises(FedqError, match="too few patients to tell the size of `y`"):
            federation.run(make_job("linear", dp=True), paths)


def test_two_hundred_levels_come_out_of_their_sum(tmp_path):
    names = [f"wärd {index:03}" for index in range(200)]
    parts = [names[:120], names[60:] * 2, [name.upper() for name in names[90:110]]]
    tables = [read_table(write_table(tmp_path / "x.csv", {"x": p, "y": p})) for p in parts]
    total = sum(Levels("x").count(table) for table in tables)
    assert exact.read_levels("x", total).levels == tuple(names)


def test_numbers_take_one_question_and_text_a_second(federation, tmp_path):
    columns = patients()
    start, _ = federation.run(make_job("logistic"), share_out(tmp_path, columns))
    assert federation.asked == [EXACT]
    assert summaries(start)["u"].center == pytest.approx(columns["u"].mean())
    federation.notes.clear()
    columns |= {"ward": np.repeat(["only-a", "B", "b"], 200), "code": np.arange(600) % 3}
    job = make_job("logistic", task={"categories": ["code"]})
    start, sites = federation.run(job, share_out(tmp_path, columns))
    assert federation.asked == [EXACT] * 3
    assert [level.lower() for level in summaries(start)["ward"].levels] == ["b", "only-a"]
    assert summaries(start)["code"].levels == ("0", "1", "2")
    assert b"only-a" not in sites["a"].profile.description


@pytest.mark.parametrize("dp", [False, True])
@pytest.mark.parametrize("pair", [("No", "Yes"), ("1", "2"), ("control", "case")])
def test_binary_labels_keep_their_spelling_and_sense(federation, tmp_path, dp, pair):
    columns = patients(900)
    paths = share_out(tmp_path, columns | {"y": np.array(pair)[columns["y"]]})
    assert summaries(federation.run(make_job("logistic", dp=dp), paths)[0])["y"].levels == pair


def test_sites_may_spell_yes_differently(federation, tmp_path):
    columns = patients()
    words = np.array([["0", "1"], ["no", "YES"], ["False", "True"]])[
        np.arange(600) // 200, columns["y"]
    ]
    paths = share_out(tmp_path, columns | {"y": words})
    assert train(federation, make_job("logistic"), paths).metrics(*paths.values())["auc"] > 0.85


def test_labels_that_noise_hides_are_asked_for(federation, tmp_path):
    columns = patients(90)
    labels = ["not in remission", "in remission"]
    paths = share_out(tmp_path, columns | {"y": np.array(labels)[columns["y"]]})
    with pytest.raises(FedqError, match="labels = "):
        federation.run(make_job("softmax", dp=True), paths)
    start, _ = federation.run(make_job("logistic", dp=True, task={"labels": labels}), paths)
    assert summaries(start)["y"].levels == tuple(labels)


def test_a_later_job_reuses_results_but_never_an_exact_one_under_dp(federation, tmp_path):
    paths = share_out(tmp_path, patients(), "abcd")
    first = train(federation, make_job("logistic"), {n: paths[n] for n in "abc"})
    federation.asked.clear()
    assert federation.run(make_job("logistic"), paths)[0].metadata == first.model.metadata
    assert federation.asked == []
    private = train(federation, make_job("logistic", dp=True), paths)
    assert all(column.noised for column in summaries(private.start).values())
    federation.asked.clear()
    assert (
        federation.run(make_job("logistic", dp=True), paths)[0].metadata == private.model.metadata
    )
    assert federation.asked == [NOISED]  # Only the columns' products are not kept.


@pytest.mark.parametrize("kind", ["linear", "softmax"])
def test_a_study_of_revision_1_keeps_its_course(federation, tmp_path, monkeypatch, kind):
    """Its stored outcomes answer those questions, and its model has those classes."""
    monkeypatch.setattr("fedq.tasks.table_site.REVISION", 1)
    payloads = []
    federation.interfere = lambda question: payloads.append(question.payload)
    columns = patients(900)
    columns["y"] = np.where(np.arange(900) < (5 if kind == "linear" else 900), columns["y"], np.nan)
    columns["y"][::100] = 1
    start, _ = federation.run(make_job(kind, dp=True), share_out(tmp_path, columns))
    assert not any(b"Products" in each or b"Survey" in each for each in payloads[1:])
    assert summaries(start)["y"].levels in (None, ("0", "1"))


def test_a_lost_release_falls_back_on_noised_sums(federation, tmp_path):
    lost = [Unanswered({"c": "absent"}, released=True)] * 2
    federation.interfere = lambda question: lost and lost.pop()
    paths = share_out(tmp_path, patients())
    model = train(federation, make_job("logistic"), paths).model
    pooled = Scorer(model.metadata, *paths.values())
    assert pooled.metrics(model.weights)["loss"] < pooled.metrics(pooled.fit())["loss"] + 0.01
    assert pooled.metrics(model.weights)["auc"] > 0.8
    assert federation.asked == [EXACT, NOISED, NOISED, NOISED]
    federation.notes.clear()
    federation.interfere = lambda question: Unanswered({"c": "left"})
    with pytest.raises(FedqError, match=r"c \(left\)"):
        federation.run(make_job("logistic"), paths)


def test_sums_that_a_restored_site_holds_back_name_it_and_the_remedy(federation, tmp_path):
    held = [Unanswered({"c": RELEASES_FORGOTTEN})]
    federation.interfere = lambda question: held and held.pop()
    with capture_logs() as logged:
        federation.run(make_job("logistic"), share_out(tmp_path, patients()))
    assert f"c ({RELEASES_FORGOTTEN})" in str(logged) and "--release-again" in str(logged)


def test_a_columns_exact_figures_go_into_one_answer_only(federation, tmp_path):
    _, sites = federation.run(make_job("logistic"), share_out(tmp_path, patients()))
    with pytest.raises(Rejected, match="already_released"):
        sites["a"].answer(EXACT, encode([Moments("u")]))


@pytest.mark.parametrize(
    ("dp", "name", "payload"),
    [
        (True, EXACT, encode([Moments("u")])),
        (False, EXACT, encode([Moments("secret")])),
        (False, EXACT, encode([Levels("u")])),
        (True, NOISED, encode([Survey("secret", 1.0)])),
        (True, NOISED, encode([Survey("u", 1.0)] * 2)),
        (True, NOISED, encode([Spelling("u", 1.0, (1,))])),
        (True, NOISED, encode([Window("u", 1.0, 0.0, 1.0, 10**9)])),
        (True, NOISED, encode([Products((Column("u"), Column("secret")))])),
        (True, NOISED, b"\xc1"),
        (True, "anything", b""),
    ],
)
def test_a_site_declines_what_the_job_does_not_allow(federation, tmp_path, dp, name, payload):
    path = write_table(tmp_path / "a.csv", patients() | {"secret": np.arange(600) % 2})
    job = make_job("logistic", dp=dp, task={"features": ["u", "v"]})
    with pytest.raises(Rejected):
        open_participant(federation.context(job, "a", path)).answer(name, payload)


def test_a_model_may_read_no_other_column(federation, tmp_path):
    paths = share_out(tmp_path, patients() | {"secret": np.arange(600) % 2})
    start, sites = federation.run(make_job("logistic", task={"features": ["u", "v"]}), paths)
    schema = read_schema(start.metadata)
    for change in (
        {"features": (*schema.features, Column("secret"))},
        {"target": Column("secret", levels=("0", "1"))},
    ):
        with pytest.raises(FedqError):
            sites["a"].learner(encode(Preparation(msgspec.structs.replace(schema, **change))))


def test_stated_labels_are_not_the_aggregators_to_change(federation, tmp_path):
    """Or it could drop one, and learn from a site's failure that a patient there has it."""
    job = make_job("softmax", dp=True, task={"labels": [0, 1, 2]})
    start, sites = federation.run(job, share_out(tmp_path, patients()))
    fewer = Column("y", levels=("0", "1"))
    schema = msgspec.structs.replace(read_schema(start.metadata), target=fewer)
    with pytest.raises(FedqError, match="another model"):
        sites["a"].learner(encode(Preparation(schema)))


@pytest.mark.parametrize(
    ("column", "usual", "rare"),
    [
        (Column("x", levels=("97",)), ["50", "51"], "97"),
        (Column("x", levels=("hiv",)), ["flu", "gout"], "hiv"),
        (Column("x", 1.0, 2.0), ["", ""], "hiv"),
        (Column("x", noised=True), ["flu", "gout"], "1a"),
    ],
)
def test_under_dp_a_model_cannot_ask_whether_one_patient_is_there(
    federation, tmp_path, column, usual, rare
):
    """A site that stops is seen to, and pays nothing for it."""
    schema = Schema("logistic", Column("y", levels=("0", "1")), (column,))
    for first in usual[0], rare:
        columns = {"x": [first, *usual * 50], "y": np.arange(101) % 2}
        path = write_table(tmp_path / "a.csv", columns)
        site = open_participant(federation.context(make_job("logistic", dp=True), "a", path))
        assert len(site.learner(encode(Preparation(schema))).train) == 101


def test_without_dp_a_site_with_none_of_the_levels_is_told(federation, tmp_path):
    schema = Schema("logistic", Column("y", levels=("0", "1")), (Column("x", levels=("f", "m")),))
    path = write_table(tmp_path / "a.csv", {"x": ["woman", "man"] * 50, "y": [0, 1] * 50})
    site = open_participant(federation.context(make_job("logistic"), "a", path))
    with pytest.raises(FedqError, match="none of the model's levels"):
        site.learner(encode(Preparation(schema)))


@pytest.mark.parametrize("products", [False, True])
@pytest.mark.parametrize("rows", [1, 30])
def test_one_patient_moves_a_noised_answer_by_at_most_one(tmp_path, rows, products):
    table = read_table(write_table(tmp_path / "a.csv", {"u": [1e9] * rows, "y": ["severe"] * rows}))
    asked = [
        Survey("u", 3),
        Window("u", 1, 0, 1, 9),
        Buckets("y", 900),
        Spelling("y", 500, (bucket("severe"),)),
    ]
    if products:
        asked = [Products((Column("u"), Column("u", scale=1e-300), Column("y")))]
    counts = probes.histograms(asked, table, row_shares(np.zeros(rows, int), rows))
    assert np.linalg.norm(counts) == pytest.approx(1)


def test_a_noised_answer_has_the_noise_that_it_is_charged_for(federation, tmp_path):
    path = write_table(tmp_path / "a.csv", patients())
    site = open_participant(federation.context(make_job("logistic", dp=True), "a", path))
    answer = site.answer(NOISED, encode([Survey("u", 1.0)]))
    empty_bins = answer.values[-400:] / probes.FIXED_POINT
    assert empty_bins.std() == pytest.approx(answer.charge.noise, rel=0.1)
    assert answer.charge.noise == site.plan[0].noise


def test_the_majority_of_columns_wins(federation, tmp_path):
    columns = patients()
    paths = share_out(tmp_path, columns)
    paths["d"] = write_table(
        tmp_path / "d.csv", {"u": columns["u"] + 99, "w": columns["v"], "y": columns["y"]}
    )
    start, sites = federation.run(make_job("logistic"), paths)
    assert summaries(start)["u"].center == pytest.approx(columns["u"].mean())
    with pytest.raises(FedqError, match=r"d\.csv lacks `v` and also has `w`"):
        sites["d"].learner(start.preparation)
    del paths["c"]
    with pytest.raises(FedqError, match="Compared with a, b: d lacks `v` and also has `w`"):
        federation.run(make_job("logistic"), paths)


@pytest.mark.parametrize("dp", [False, True])
def test_a_site_that_codes_a_column_in_words_is_told(federation, tmp_path, dp):
    sex = np.concatenate([np.arange(900) % 2, ["F", "M"] * 150])
    paths = share_out(tmp_path, patients(1200) | {"sex": sex}, "abcd")
    start, sites = federation.run(make_job("logistic", dp=dp), paths)
    with pytest.raises(FedqError, match="column `sex`: expected a number"):
        sites["d"].learner(start.preparation)
