import random

import numpy as np
import pytest
from scipy import stats

from fedq.privacy.noise import Noise


def seeded(seed=0):
    return Noise(random.Random(seed).randbytes)


def test_values_are_normal_and_independent():
    values = seeded().normal(1 << 20)
    assert stats.kstest(values[:200_000], "norm").pvalue > 0.001
    assert np.mean(abs(values) > 3.5) == pytest.approx(2 * stats.norm.sf(3.5), rel=0.15)
    # The two halves of a block come from the same pairs of uniform values.
    halves = values.reshape(-1, 2, 1 << 13).swapaxes(0, 1).reshape(2, -1)
    for power in (1, 2):
        assert abs(np.corrcoef(halves**power)[0, 1]) < 0.005


@pytest.mark.parametrize("shape", [(), 0, 1, (3, 5), (1 << 14) + 1])
def test_shapes_and_types(shape):
    values = seeded().normal(shape, np.float32)
    assert (values.shape, values.dtype) == (np.empty(shape).shape, np.float32)
    assert np.array_equal(values, seeded().normal(shape).astype(np.float32))


def test_the_stream_follows_the_key_and_never_repeats():
    noise = seeded()
    first = noise.normal(100)
    assert np.array_equal(first, seeded().normal(100))
    assert not np.isin(first, [noise.normal(100), seeded(1).normal(100)]).any()


def test_the_low_bits_of_a_perturbed_value_say_nothing_of_it():
    values = np.full(50_000, 1 / 3)
    noised = seeded().perturb(values, 3.0)
    assert (noised.mean(), noised.std()) == pytest.approx((1 / 3, 3), abs=0.04)
    assert not (noised * 2**18 % 1).any()


@pytest.mark.parametrize(("count", "rate"), [(1, 0.5), (20, 0.01), (50, 0.3), (30, 0.99)])
def test_each_record_is_sampled_independently(count, rate):
    noise, taken = seeded(), np.zeros((4000, count))
    for row in taken:
        sample = noise.poisson_sample(count, rate)
        assert (np.diff(sample) > 0).all()
        row[sample] = 1
    variance = rate * (1 - rate)
    assert abs(taken.mean(0) - rate).max() < 4 * np.sqrt(variance / 4000)
    assert taken.sum(1).var() == pytest.approx(count * variance, rel=0.15)


def test_sampling_at_the_extremes():
    assert seeded().poisson_sample(3, 1).tolist() == [0, 1, 2]
    assert seeded().poisson_sample(0, 0.5).size == seeded().poisson_sample(9, 1e-12).size == 0
    assert 800 < seeded().poisson_sample(10**12, 1e-9).size < 1200
