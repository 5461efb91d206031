import json

import numpy as np
import pytest

from fedq.errors import FedqError
from fedq.privacy.accountant import epsilon
from fedq.tasks.model import load
from fedq.tasks.scoring import Scorer
from support.tables import make_job, patients, share_out, train, write_table


def amounts(rows=600):
    u, v, w, error = np.random.default_rng(1).normal(size=(4, rows))
    return {"u": 100 + 10 * u, "v": u + v, "w": w, "y": 50_000 + 20 * u - 7 * v + error}


def test_linear_defaults_reach_least_squares(federation, tmp_path):
    columns = amounts()
    trained = train(federation, make_job("linear"), share_out(tmp_path, columns))
    design = np.column_stack([np.ones(600), columns["u"], columns["v"], columns["w"]])
    expected = design @ np.linalg.lstsq(design, columns["y"])[0]
    predicted = trained.model.predict(write_table(tmp_path / "all.csv", columns))["prediction"]
    np.testing.assert_allclose(predicted, expected, atol=0.05)


@pytest.mark.parametrize("penalty", [{"l1": 0.03}, {"l2": 0.1}])
def test_penalties_are_the_elastic_nets(federation, tmp_path, library, penalty):
    library("sklearn")
    from sklearn.linear_model import Lasso, Ridge

    columns = amounts()
    paths = dict.fromkeys("abc", write_table(tmp_path / "all.csv", columns))
    job = make_job("linear", training={"updates": 1, "converge": True, **penalty})
    weight = train(federation, job, paths).model.weights["weight"][0]
    *inputs, target = ((x - x.mean()) / x.std() for x in columns.values())
    peer = Lasso(0.03, tol=1e-10) if "l1" in penalty else Ridge(0.1 * 600)
    np.testing.assert_allclose(weight, peer.fit(np.transpose(inputs), target).coef_, atol=1e-4)
    assert (weight[2] == 0) == ("l1" in penalty)


@pytest.mark.parametrize("dp", [False, True])
def test_fedprox_holds_an_update_near_its_start(federation, tmp_path, dp):
    paths = share_out(tmp_path, patients())
    jobs = [make_job("logistic", dp=dp, training={"updates": 1, "proximal": mu}) for mu in (0, 50)]
    free, held = (np.abs(train(federation, j, paths).model.weights["weight"]).sum() for j in jobs)
    assert 0 < held < free / 10


@pytest.mark.parametrize("dp", [False, True])
def test_softmax_learns_text_labels_from_a_text_category(federation, tmp_path, dp):
    ward = np.random.default_rng(0).integers(3, size=2400)
    labels = np.array(["Mild", "Severe", "très grave"])[ward]
    columns = {"ward": np.array(["North", "south", "East"])[ward], "y": labels}
    trained = train(federation, make_job("softmax", dp=dp), share_out(tmp_path, columns))
    new = write_table(tmp_path / "new.csv", {"WARD": ["north", "South", "east"]})
    assert trained.model.predict(new)["prediction"].tolist() == ["Mild", "Severe", "très grave"]
    assert ("North" in str(trained.model.metadata)) == (not dp)


def test_a_class_that_the_noise_hides_keeps_its_rows_and_its_probability(federation, tmp_path):
    random = np.random.default_rng(0)
    y = random.permutation(np.repeat([0, 1, 7], [1490, 1490, 20]))
    columns = {f"x{i}": random.normal(size=3000) + 4 * (y == i) for i in (1, 7)} | {"y": y}
    paths, whole = share_out(tmp_path, columns), write_table(tmp_path / "all.csv", columns)
    trained = train(federation, make_job("softmax", dp=True), paths)
    assert trained.model.schema.target.levels == ("0", "1", "(other)")
    assert sum(len(learner.train) for learner in trained.learners.values()) == 3000
    found = trained.model.predict(whole)
    other = found["probability_(other)"]
    assert other[y == 7].mean() > 20 * other[y != 7].mean()
    assert np.mean(found["prediction"] == y) == pytest.approx(
        trained.metrics(whole)["accuracy"], abs=0.01
    )
    assert trained.metrics(whole)["auc"] > 0.95
    # Neither a later job, which reuses the labels, nor one that states them, adds a class.
    for labels, levels in ((None, ("0", "1", "(other)")), ([0, 1, 7], ("0", "1", "7"))):
        job = make_job("softmax", dp=True, task={"labels": labels}, training={"updates": 1})
        assert train(federation, job, paths).model.schema.target.levels == levels


@pytest.mark.parametrize(("dp", "regression"), [(False, False), (True, False), (False, True)])
def test_an_mlp_learns_what_no_line_can(federation, tmp_path, dp, regression):
    u, v = np.random.default_rng(0).normal(size=(2, 1500))
    paths = share_out(tmp_path, {"u": u, "v": v, "y": u * v if regression else (u * v > 0) * 1})
    task = {"hidden": [24], "regression": regression}
    trained = train(federation, make_job("mlp", dp=dp, task=task, training={"updates": 15}), paths)
    assert trained.metrics(paths["a"])["r2" if regression else "accuracy"] > 0.85


def test_a_private_linear_model_needs_no_ranges(federation, tmp_path):
    paths = share_out(tmp_path, amounts(3000))
    assert train(federation, make_job("linear", dp=True), paths).metrics(paths["a"])["r2"] > 0.93


@pytest.mark.parametrize("training", [{}, {"batch_size": 50, "steps": 3}])
def test_the_plan_covers_every_update_and_fills_the_budget(federation, tmp_path, training):
    job = make_job("logistic", dp=True, training=training, evaluation={"holdout": 0.2})
    trained = train(federation, job, share_out(tmp_path, patients()))
    plan, charge = trained.sites["a"].plan, trained.learners["a"].charge
    assert 2.9 < epsilon(plan, 1e-5) <= 3
    assert (plan[-1].rate, plan[-1].noise, plan[-1].steps) == (
        charge.rate,
        charge.noise,
        40 * charge.steps,
    )
    assert charge.rate == (50 / 160 if training else 1)


def test_bad_training_settings_are_explained(federation, tmp_path):
    paths = share_out(tmp_path, amounts())
    with pytest.raises(FedqError, match="diverged"):
        train(federation, make_job("linear", training={"learning_rate": 1e3, "steps": 50}), paths)
    with pytest.raises(FedqError, match="no privacy budget covers"):
        train(federation, make_job("linear", dp=True, training={"converge": True}), paths)


def test_small_batches_are_stable(federation, tmp_path):
    paths = share_out(tmp_path, amounts())
    trained = train(federation, make_job("linear", training={"batch_size": 1}), paths)
    assert trained.metrics(paths["a"])["r2"] > 0.99


def test_a_job_starts_from_an_earlier_model_and_asks_nothing(federation, tmp_path):
    paths, job = share_out(tmp_path, patients()), make_job("logistic")
    first = train(federation, job, paths).model
    first.save(tmp_path / "first")
    earlier = (tmp_path / "first/model.safetensors").read_bytes()
    federation.asked.clear()
    federation.notes.clear()
    start, _ = federation.run(job, paths, earlier)
    assert (federation.asked, start.metadata) == ([], first.metadata)
    np.testing.assert_array_equal(start.weights["weight"], first.weights["weight"])
    with pytest.raises(FedqError, match="is a logistic model of `y`"):
        federation.run(make_job("softmax"), paths, earlier)
    with pytest.raises(FedqError, match="the earlier model also has `v`"):
        federation.run(make_job("logistic", task={"features": ["u"]}), paths, earlier)


def test_a_site_that_differs_gains_by_its_personalised_model(federation, tmp_path):
    columns = patients(1200)
    columns["v"][800:] *= -1
    paths = share_out(tmp_path, columns)
    trained = train(federation, make_job("logistic", evaluation={"holdout": 0.3}), paths)
    trained.learners["c"].finish(trained.model.weights)
    results = json.loads((federation.folder / "c/comparison.json").read_text())
    assert results["rows"] == pytest.approx(120, abs=25)
    assert (
        max(results[k]["loss"] for k in ("local", "personalised"))
        < results["federated"]["loss"] - 0.03
    )
    kept = load(federation.folder / "c/personalised")
    assert Scorer(kept.metadata, paths["c"]).metrics(kept.weights)["auc"] > 0.85


@pytest.mark.parametrize("seed", range(5))
def test_heart_is_close_to_the_pooled_fit(federation, tmp_path, real_data, seed):
    paths, test = {}, []
    for source in sorted((real_data / "heart").glob("*.csv")):
        header, *rows = source.read_text().replace("disease", "y").splitlines()
        rows = np.random.default_rng(seed).permutation(rows).tolist()
        test += rows[::3]
        del rows[::3]
        paths[source.stem] = tmp_path / source.name
        paths[source.stem].write_text("\n".join([header, *rows]))
    (held_out := tmp_path / "test.csv").write_text("\n".join([header, *test]))
    federation.seed = seed
    plain, private = (train(federation, make_job("logistic", dp=dp), paths) for dp in (False, True))
    metadata = plain.model.metadata
    pooled = Scorer(metadata, held_out).metrics(Scorer(metadata, *paths.values()).fit())["auc"]
    assert pooled > 0.84
    assert plain.metrics(held_out)["auc"] > pooled - 0.01
    assert private.metrics(held_out)["auc"] > pooled - 0.05
