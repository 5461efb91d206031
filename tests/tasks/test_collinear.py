import msgspec
import numpy as np
import pytest

from fedq.contract import Unanswered
from fedq.errors import FedqError
from fedq.tasks.collinear import Stretch, Stretched
from fedq.tasks.network import Examples, Network
from fedq.tasks.schema import Column, Schema
from support.tables import make_job, patients, share_out, train, write_table


def like_columns(kind, correlation, center=10):
    """The inputs, and the table. Most of the signal is in the difference of two columns."""
    random = np.random.default_rng(0)
    own, shared = random.normal(size=(2400, 5)), random.normal(np.repeat([-0.5, 0, 0.5], 800))
    inputs = correlation**0.5 * shared[:, None] + (1 - correlation) ** 0.5 * own
    y = own[:, 0] - own[:, 1] + shared / 2 + random.logistic(size=2400)
    y = y if kind == "linear" else np.digitize(y, [0] if kind == "logistic" else [-1, 1])
    return inputs, {f"x{i}": (center + inputs[:, i]) * 100.0 ** (i - 2) for i in range(5)} | {
        "y": y
    }


@pytest.mark.parametrize(
    ("dp", "correlation", "gap"), [(False, 0.99, 0.1), (False, 0.999, 0.25), (True, 0.99, 0.5)]
)
@pytest.mark.parametrize("kind", ["linear", "logistic", "softmax"])
def test_defaults_learn_from_the_difference_of_two_like_columns(
    federation, tmp_path, library, kind, dp, correlation, gap
):
    library("sklearn")
    from sklearn.linear_model import LinearRegression, LogisticRegression

    inputs, columns = like_columns(kind, correlation, 10 if dp else 50)
    model = train(federation, make_job(kind, dp=dp), share_out(tmp_path, columns)).model
    name = {"linear": "prediction", "logistic": "probability", "softmax": "probability_2"}[kind]
    found = model.predict(write_table(tmp_path / "all.csv", columns))[name]
    if kind == "linear":
        pooled = LinearRegression().fit(inputs, columns["y"]).predict(inputs)
    else:
        peer = LogisticRegression(C=1e9, solver="newton-cg")
        pooled = peer.fit(inputs, columns["y"]).predict_proba(inputs)[:, -1]
    print(f"{kind}, dp={dp}: {np.std(found - pooled) / np.std(pooled):.2f}")
    assert np.std(found - pooled) < gap * np.std(pooled)  # Plain steps leave over 0.5.
    assert len(federation.asked) <= 3


def test_a_stretch_changes_no_score():
    random = np.random.default_rng(0)
    features = Column("c", levels=("a", "b")), Column("u"), Column("v"), Column("w")
    schema = Schema("softmax", Column("y", levels=("0", "1")), features)
    examples = Examples(random.normal(size=(9, 5)).astype("f4"), np.zeros((9, 2)))
    stretched = Stretched(Stretch(("w", "u"), ((2.0, -2.0, 0.5),)), schema, examples)
    weights = {"weight": random.normal(size=(2, 5)), "bias": random.normal(size=2)}
    entered = stretched.enter(weights)
    np.testing.assert_allclose(
        Network(entered, "softmax").scores(stretched.examples.inputs),
        Network(weights, "softmax").scores(examples.inputs),
        atol=1e-5,
    )
    for name, tensor in stretched.leave(entered).items():
        np.testing.assert_allclose(tensor, weights[name])


@pytest.mark.parametrize("size", [1e-30, 1.0, 1e30])
def test_a_row_is_clipped_however_far_it_is_stretched(size):
    schema = Schema("linear", Column("y"), (Column("u"), Column("v")))
    examples = Examples(np.array([[1e9, -3], [0, 0], [4, 4]], "f4"), np.full((3, 1), 1e9, "f4"))
    stretch = Stretch(("u", "v"), ((1e3, 1e3, -1e3),) * 100)
    stretched = Stretched(stretch, schema, examples).examples
    network = Network({"weight": np.full((1, 2), size), "bias": np.zeros(1)}, "identity")
    for row in range(3):
        assert np.linalg.norm(network.clipped_gradient(stretched, np.array([row]), 1e-4)) < 1.001e-4


def test_a_job_goes_on_without_its_products(federation, tmp_path):
    federation.interfere = lambda question: b"Products" in question.payload and Unanswered({})
    paths = share_out(tmp_path, like_columns("logistic", 0.99)[1])
    start, sites = federation.run(make_job("logistic", dp=True), paths)
    assert len(federation.asked) == 3
    assert sites["a"].learner(start.preparation).prepared.stretch is None


@pytest.mark.parametrize(("names", "row"), [("uy", [1, 1, 1]), ("uv", [1]), ("uv", [1, 1, np.nan])])
def test_a_site_refuses_a_stretch_that_does_not_fit(federation, tmp_path, names, row):
    start, sites = federation.run(make_job("logistic", dp=True), share_out(tmp_path, patients()))
    preparation = msgspec.msgpack.decode(start.preparation)
    preparation["stretch"] = {"names": list(names), "directions": [row]}
    with pytest.raises(FedqError, match="malformed"):
        sites["a"].learner(msgspec.msgpack.encode(preparation))
