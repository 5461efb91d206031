from importlib import import_module

import numpy as np
import polars as pl
import pytest
import safetensors.numpy
import scipy.sparse

from fedq.errors import FedqError

X = np.random.default_rng(0).normal(size=(300, 3))
LABELS = np.where(X[:, 0] > 0, "ill", "well")
CLASSES = ["well", "ill"]
MLP = {"hidden_layer_sizes": [8], "learning_rate_init": 0.03, "batch_size": 16, "random_state": 0}


@pytest.fixture
def adapter(library):
    library("sklearn")
    return import_module("fedq.adapters.scikit")


def estimator(path, **options):
    module, _, name = path.partition(".")
    return getattr(import_module(f"sklearn.{module}"), name)(**options)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("path", "options", "targets", "classes"),
    [
        ("linear_model.SGDClassifier", {}, LABELS, CLASSES),
        ("linear_model.Perceptron", {}, X.argmax(1), range(3)),
        ("linear_model.SGDRegressor", {}, X @ [1, 2, 3], None),
        ("neural_network.MLPClassifier", MLP, LABELS, CLASSES),
        ("neural_network.MLPRegressor", MLP, X[:, :2], None),
    ],
)
def test_estimators_average_and_load(adapter, site, tmp_path, path, options, targets, classes):
    template = estimator(path, **options)
    trainers = [
        adapter.SklearnTrainer(template, form(X[i::3]), targets[i::3], classes=classes)
        for i, form in enumerate([np.array, np.float32, scipy.sparse.csr_array])
    ]
    sites, weights = [site(each) for each in trainers], trainers[0].initial()
    assert len({each.profile.description for each in sites}) == 1
    for _ in range(15):
        trained = [each.fit(weights) for each in sites]
        weights = {
            n: np.mean([t[n] for t in trained], 0).astype(a.dtype) for n, a in weights.items()
        }
    safetensors.numpy.save_file(weights, tmp_path / "model.safetensors")
    assert adapter.load_model(template, tmp_path, classes=classes).score(X, targets) > 0.9


def test_the_initial_model_owes_nothing_to_the_records(adapter):
    template = estimator("neural_network.MLPClassifier", **MLP)
    one, other = (
        adapter.SklearnTrainer(template, X[rows], LABELS[rows], classes=CLASSES).initial()
        for rows in (slice(100), slice(100, None))
    )
    np.testing.assert_equal(one, other)


def test_sites_whose_columns_are_in_another_order_never_mix(adapter, site):
    template = estimator("linear_model.SGDRegressor")
    one, other = (
        site(adapter.SklearnTrainer(template, pl.DataFrame(X, list(names)), X[:, 0]))
        for names in ("abc", "bac")
    )
    with pytest.raises(FedqError, match="`columns "):
        one.learner(other.profile.description)


@pytest.mark.parametrize(
    ("path", "options", "features", "classes", "cause"),
    [
        ("ensemble.RandomForestClassifier", {}, X, CLASSES, "cannot be federated"),
        ("naive_bayes.GaussianNB", {}, X, CLASSES, "cannot be federated"),
        ("linear_model.SGDClassifier", {"average": True}, X, CLASSES, "without `average`"),
        ("linear_model.SGDClassifier", {}, X, None, "needs `classes`"),
        ("linear_model.SGDClassifier", {}, X, ["ill", "fine"], "not among `classes`"),
        ("linear_model.SGDClassifier", {}, X * np.nan, CLASSES, "NaN"),
        ("linear_model.SGDClassifier", {}, X[1:], CLASSES, "a target for each row"),
    ],
)
def test_mistakes_are_named(adapter, path, options, features, classes, cause):
    with pytest.raises(FedqError, match=cause):
        adapter.SklearnTrainer(estimator(path, **options), features, LABELS, classes=classes)
