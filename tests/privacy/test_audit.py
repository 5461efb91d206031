"""Plants a record, and bounds ε from below by how well trained models give it away.

The record alone has a value, a huge one, in the last feature, so its clipped gradient is as long as
allowed and the attacker need only read that feature's weight. `pytest -s` shows the figures.
"""

import random
from functools import partial

import numpy as np
import pytest
from scipy import stats

from fedq.adapters.terms import Terms
from fedq.contract import Charge
from fedq.job import parse_job
from fedq.privacy.accountant import epsilon
from fedq.privacy.noise import Noise
from fedq.tasks.network import Examples, Network, initial_weights
from fedq.tasks.sgd import dp_sgd

JOB = parse_job({"task": {"kind": "custom"}, "training": {"updates": 1}})
CLAIMED, DELTA = JOB.privacy.epsilon, JOB.privacy.delta
ROWS, FEATURES = 16, 3
# So slow that the model never fits the record, whose gradient would then vanish.
LEARNING_RATE = 1e-7


def rows(planted):
    """Without the record its row is zeros, since the count of rows is public."""
    inputs = np.random.default_rng(0).normal(size=(ROWS, FEATURES)).astype(np.float32)
    inputs[:, -1] = inputs[0] = 0
    inputs[0, -1] = 1000 * planted
    return inputs, (inputs[:, :1] >= 0).astype(np.float32)


def built_in(planted, terms, *, rate):
    examples, charge = Examples(*rows(planted)), terms.charge(rate, steps=4)
    start = initial_weights((FEATURES, 1))

    def train():
        network = Network(start, "logistic")
        dp_sgd(
            network,
            examples,
            charge,
            terms.noise,
            clip=terms.clip,
            learning_rate=LEARNING_RATE,
            samples=ROWS,
        )
        return network.weights["weight"][0, -1]

    return train


def pytorch(planted, terms, *, rate):
    import torch

    from fedq.adapters.pytorch import TorchTrainer

    trainer = TorchTrainer(
        torch.nn.Linear(FEATURES, 1),
        torch.utils.data.TensorDataset(*map(torch.tensor, rows(planted))),
        torch.nn.functional.binary_cross_entropy_with_logits,
        partial(torch.optim.SGD, lr=LEARNING_RATE),
        batch_size=int(rate * ROWS),
    )
    trainer.join(terms)
    return lambda: trainer.fit(initial_weights((FEATURES, 1)))["weight"][0, -1]


def error_rates(without, planted, thresholds):
    """Clopper–Pearson upper limits on false alarms and misses; both hold with 95% confidence."""
    wrong = np.array(
        [(without > thresholds[:, None]).sum(1), (planted <= thresholds[:, None]).sum(1)]
    )
    return np.nan_to_num(stats.beta.ppf(0.975, wrong + 1, len(without) - wrong), nan=1)


def any_mechanism(alarms, misses):
    """What (ε, δ)-DP itself implies of every test (Kairouz, Oh and Viswanath, 2015)."""
    return np.log(np.maximum((1 - DELTA - misses) / alarms, (1 - DELTA - alarms) / misses).clip(1))


def gaussian_shift(alarms, misses):
    """Far tighter, but only for unsampled steps, which claim to be one Gaussian release."""
    return (stats.norm.isf(alarms) + stats.norm.isf(misses)).clip(1e-6)


def audit(build, rate, runs):
    terms = Terms(JOB, random.Random(0).randbytes)
    trainers = [build(planted, terms, rate=rate) for planted in (False, True)]
    scores = np.array([[train() for _ in range(runs)] for train in trainers])
    # The threshold is chosen on some runs and judged on the others.
    choosing, judging = np.split(scores, [runs // 4], axis=1)
    strength = gaussian_shift if rate == 1 else any_mechanism
    thresholds = np.quantile(choosing, np.linspace(0, 1, 201))
    best = thresholds[[strength(*error_rates(*choosing, thresholds)).argmax()]]
    found = strength(*error_rates(*judging, best))[0]
    return epsilon([Charge(1, 1 / found)], DELTA) if rate == 1 else found


def without_clipping(monkeypatch):
    """A limit that no gradient reaches, with the noise of a limit of 1."""
    monkeypatch.setattr(Terms, "clip", 1e9)
    perturb = Noise.perturb
    monkeypatch.setattr(Noise, "perturb", lambda *given: perturb(*given[:-1], given[-1] / 1e9))


def with_noise_times(factor, monkeypatch):
    real = Noise.normal
    monkeypatch.setattr(Noise, "normal", lambda *given: factor * real(*given))


FAULTS = {
    "as shipped": lambda monkeypatch: None,
    "no clipping": without_clipping,
    "no noise": partial(with_noise_times, 0),
    "half the noise": partial(with_noise_times, 0.5),
}


@pytest.mark.parametrize(
    ("rate", "fault"),
    [(rate, fault) for rate in (1, 0.25) for fault in FAULTS if rate == 1 or "half" not in fault],
)
@pytest.mark.parametrize("runs", [1200, pytest.param(20_000, marks=pytest.mark.slow)])
def test_built_in_training(monkeypatch, rate, fault, runs):
    FAULTS[fault](monkeypatch)
    check(audit(built_in, rate, runs), rate, fault)


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_the_pytorch_adapter(library, monkeypatch, fault):
    library("opacus")
    FAULTS[fault](monkeypatch)
    check(audit(pytorch, 1, 2000), 1, fault)


def check(found, rate, fault):
    print(f"\nrate {rate}, {fault}: ε ≥ {found:.2f}, against {CLAIMED} claimed")
    assert (found <= CLAIMED) == (fault == "as shipped")
    assert found > CLAIMED / 2 or rate < 1  # An attack that finds nothing proves nothing.
