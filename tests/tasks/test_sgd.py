import random

import numpy as np
import pytest

from fedq.contract import Charge
from fedq.privacy.noise import Noise
from fedq.tasks.metrics import row_losses
from fedq.tasks.network import Examples, Network, initial_weights
from fedq.tasks.sgd import dp_sgd, private_gradient

SHAPES = [
    ("identity", (4, 1)),
    ("logistic", (4, 1)),
    ("softmax", (4, 3)),
    ("softmax", (4, 6, 5, 3)),
]


def make(link, sizes, rows=12, patients=None):
    draw = np.random.default_rng(0)
    network = Network(initial_weights(sizes), link)
    network.vector[:] = draw.normal(0, 0.5, network.vector.size)
    targets = np.eye(sizes[-1] + 1)[draw.integers(max(sizes[-1], 2), size=rows), : sizes[-1]]
    inputs = draw.normal(size=(rows, sizes[0])) * draw.uniform(0.1, 4, (rows, 1))
    return network, Examples(inputs.astype("f4"), targets.astype("f4"), patients)


def noise(seed=0):
    return Noise(random.Random(seed).randbytes)


@pytest.mark.parametrize(("link", "sizes"), SHAPES)
def test_the_gradient_is_the_slope_of_the_loss(link, sizes):
    network, examples = make(link, sizes)
    gradient, losses = network.gradient(examples), []
    direction = np.cos(np.arange(gradient.size)).astype("f4")
    for step in (1e-3, -2e-3):
        network.vector += step * direction
        losses.append(row_losses(link, network.scores(examples.inputs), examples.targets).mean())
    slope = (losses[0] - losses[1]) / 2e-3 / (2 if link == "identity" else 1)
    assert slope == pytest.approx(gradient @ direction, rel=0.02, abs=1e-3)


@pytest.mark.parametrize(("link", "sizes"), SHAPES)
def test_closed_form_clipping_equals_a_loop(link, sizes):
    network, examples = make(link, sizes)
    rows = np.array([0, 1, 2, 3, 5, 7, 8, 11])
    each = [network.gradient(examples[np.array([row])]) for row in rows]
    clip = float(np.median(np.linalg.norm(each, axis=1)))
    expected = sum(g * min(1, clip / np.linalg.norm(g)) for g in each)
    np.testing.assert_allclose(network.clipped_gradient(examples, rows, clip), expected, atol=1e-5)


def test_a_patient_with_many_rows_counts_once_and_is_sampled_whole():
    network, one = make("logistic", (4, 1), rows=1)
    many = Examples(one.inputs.repeat(50, 0), one.targets.repeat(50, 0), np.zeros(50, int))
    source, charge = noise(), Charge(0.5, 1e-4)
    norms = [
        np.linalg.norm(private_gradient(network, many, charge, 0.01, source)) for _ in range(200)
    ]
    assert set(np.round(norms, 4)) == {0, 0.01}
    assert np.mean(norms) == pytest.approx(0.005, rel=0.25)


def test_a_record_that_overflows_leaves_no_trace():
    network, examples = make("identity", (4, 1))
    network.vector[0], examples.inputs[:, 0], examples.inputs[3, 0] = 3e38, 0, 4
    assert np.linalg.norm(network.clipped_gradient(examples, np.arange(12), 1.0)) <= 12


def test_noise_is_sigma_times_the_clip_over_the_expected_batch():
    network = Network(initial_weights((20_000, 1)), "logistic")
    nobody = Examples(np.zeros((0, 20_000), "f4"), np.zeros((0, 1), "f4"))
    dp_sgd(network, nobody, Charge(0.1, 3.0, 4), noise(), clip=2.0, learning_rate=0.5, samples=100)
    assert network.vector.std() == pytest.approx(0.5 * 3 * 2 * 4**0.5 / 10, rel=0.02)
