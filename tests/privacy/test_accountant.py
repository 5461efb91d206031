import json
import math
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from prv_accountant import PoissonSubsampledGaussianMechanism, PRVAccountant
from scipy.special import ndtr

from fedq.contract import Charge
from fedq.errors import FedqError
from fedq.privacy.accountant import MIN_NOISE, affordable, calibrate, epsilon
from support.command import fedq

REFERENCES = [
    (0.01, 1.0, 1000, 1e-5, 1.8282),
    (0.05, 2.0, 500, 1e-5, 2.5320),
    (0.1, 4.0, 1000, 1e-6, 3.8688),
    (0.001, 0.6, 10000, 1e-6, 3.1522),
    (1, 10, 100, 1e-5, 4.3772),
]


def between(low, high):
    return st.floats(math.log(low), math.log(high)).map(lambda x: min(math.exp(x), high))


@pytest.mark.parametrize(("rate", "noise", "steps", "delta", "reference"), REFERENCES)
def test_reference_values(rate, noise, steps, delta, reference):
    assert reference - 5e-5 <= epsilon([Charge(rate, noise, steps)], delta) <= reference * 1.02


@pytest.mark.parametrize(
    ("charges", "delta"),
    [
        ([Charge(1, 8, 2), Charge(1, 20), Charge(0.2, 4, 101), Charge(0.02, 1.1, 300)], 1e-5),
        ([Charge(0.99, 3, 7), Charge(0.3, 0.6)], 1e-3),
        ([Charge(0.05, 1.5, 200)], 1e-10),
    ],
)
def test_agrees_with_the_library_used_plainly(charges, delta):
    mechanisms = [PoissonSubsampledGaussianMechanism(c.rate, c.noise) for c in charges]
    steps = [charge.steps for charge in charges]
    plain = PRVAccountant(mechanisms, 0.02, delta / 1000, steps)
    _, estimate, _ = plain.compute_epsilon(delta, steps)
    assert estimate <= epsilon(charges, delta) <= estimate * 1.015


@settings(max_examples=20)
@given(between(0.3, 10), st.integers(1, 300), between(1e-10, 1e-2))
def test_almost_full_sampling_costs_what_the_exact_formula_gives(shift, steps, delta):
    from fedq.privacy.prv import Composition

    noise = math.sqrt(steps) / shift
    exact = epsilon([Charge(1, noise, steps)], delta)
    estimate, upper = Composition([Charge(1 - 1e-9, noise, steps)], delta).bound(exact / 100, 2**19)
    assert estimate == pytest.approx(exact, rel=1e-3)
    assert upper >= exact


@pytest.mark.parametrize(("rate", "noise", "steps"), [(0.1, 2, 400), (0.5, 0.7, 3), (0.95, 10, 40)])
def test_the_bound_for_a_removed_record_covers_an_added_one(rate, noise, steps):
    """prv-accountant composes only the first direction, so this composes the other."""
    spent, losses = epsilon([Charge(rate, noise, steps)], 1e-5), np.arange(-(2**15), 2**15) / 1024
    edges = np.append(losses, 32) - 1 / 2048
    with np.errstate(divide="ignore"):
        outputs = noise**2 * np.log1p(np.maximum(np.expm1(-edges) / rate, -1)) + 0.5
    step = np.fft.rfft(np.fft.ifftshift(-np.diff(ndtr(outputs / noise))))
    composed = np.fft.fftshift(np.fft.irfft(step**steps))
    assert composed.sum() == pytest.approx(1)
    assert composed @ -np.expm1(spent - losses).clip(max=0) <= 1e-5


def test_nothing_costs_nothing_and_order_does_not_matter():
    one, other = Charge(0.1, 2, 5), Charge(1, 9)
    assert epsilon([], 1e-5) == 0
    assert epsilon(iter([one, other, one]), 1e-5) == epsilon([other, Charge(0.1, 2, 10)], 1e-5)


@settings(max_examples=15)
@given(between(0.005, 1), st.integers(1, 2000), between(0.5, 50), between(1e-8, 1e-3))
def test_a_calibrated_plan_and_its_prefixes_just_fit(rate, steps, budget, delta):
    def plan(noise, steps=steps):
        return [Charge(1, 5 * noise), Charge(rate, noise, steps)]

    noise = calibrate(plan, budget, delta)
    assert budget * 0.99 <= epsilon(plan(noise), delta) <= budget or noise < MIN_NOISE * 1.01
    for done in {1, steps // 2 or 1, steps - 1 or 1}:
        assert epsilon(plan(noise, done), delta) <= budget


def test_affordable_updates():
    noise = calibrate(lambda noise: [Charge(0.1, noise, 400)], 3, 1e-5)
    assert affordable(Charge(0.1, noise, 10), 40, 3, 1e-5) == 40
    assert affordable(Charge(0.1, noise, 10), 10**9, 3, 1e-5) == 40
    assert affordable(Charge(1, 0.5), 40, 3, 1e-5) == 0


def test_a_plan_that_no_noise_can_save_is_refused():
    with pytest.raises(FedqError, match="No amount of noise"):
        calibrate(lambda noise: [Charge(1, 0.5), Charge(1, noise)], 3, 1e-5)


@pytest.mark.parametrize("charge", [Charge(0, 1), Charge(2, 1), Charge(1, math.nan), Charge(1, 0)])
def test_a_senseless_charge_is_refused(charge):
    with pytest.raises(FedqError, match="A charge needs"):
        epsilon([charge], 1e-5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("rate", [1e-12, 0.5, 1])
@pytest.mark.parametrize("noise", [1e-3, 1e9])
@pytest.mark.parametrize("steps", [1, 10**12])
def test_extreme_settings_get_an_answer(rate, noise, steps):
    spent = epsilon([Charge(rate, noise, steps)], 1e-20)
    assert 0 <= spent < math.inf
    assert spent > 1000 or noise > 1


def test_the_command_finds_the_noise_for_a_budget():
    done = fedq("privacy", "--rate", 0.01, "--steps", 1000, "--epsilon", 1.85, "--json")
    found = json.loads(done.stdout)
    assert found["noise"] == pytest.approx(1, abs=0.01)
    assert found["epsilon"] <= 1.85


def test_the_manuals_commands():
    page = (Path(__file__).parents[2] / "docs" / "privacy.md").read_text("utf-8")
    shown = re.findall(r"^\$ fedq (.*)\n(.*\n)", page, re.MULTILINE)
    assert shown
    for command, output in shown:
        assert fedq(*command.split()).stdout == output


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (["--rate", 2, "--noise", 1], "--rate"),
        (["--rate", 1, "--noise", "nan"], "--noise"),
        (["--rate", 1], "one of --noise and --epsilon"),
    ],
)
def test_the_command_names_a_bad_option(options, named):
    assert named in fedq("privacy", "--steps", 1, *options, ok=False).stderr
