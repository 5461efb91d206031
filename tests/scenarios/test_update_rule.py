from itertools import pairwise

import numpy as np
import pytest

from fedq_scenarios.simulator.simulation import Hooks
from support.simulated import custom_job, model_of, simulate, summary_of, with_trainer

CONSTANT = """
    class Trainer:
        def __init__(self, path):
            samples, value = path.read_text().split()
            self.samples, self.value = int(samples), float(value)
        def initial(self):
            return {"w": np.zeros(3, np.float32)}
        def fit(self, weights):
            return {"w": np.full(3, self.value, np.float32)}
"""
HALFWAY = """
    class Trainer:
        def __init__(self, path):
            self.samples = int(path.read_text())
        def initial(self):
            return {"w": np.linspace(-1, 1, 6).reshape(2, 3)}
        def fit(self, weights):
            return {"w": np.sin(weights["w"] * self.samples / 200) + weights["w"] / 2 + 0.1}
"""


def constants(folder, *sites):
    return with_trainer(folder, CONSTANT, [{"says": says, "train_s": s} for says, s in sites])


def test_one_update_each_gives_the_weighted_mean(tmp_path):
    sites = constants(tmp_path, ("500 0.42", 1), ("300 0.55", 1), ("200 0.30", 1))
    simulation = simulate(tmp_path, job=custom_job(1), **sites)
    np.testing.assert_allclose(model_of(simulation)["w"], 0.435, atol=1e-6)
    (line,) = simulation.log("ledger")
    assert (line["weights"], line["staleness"]) == ([0.5, 0.3, 0.2], [0, 0, 0])


@pytest.mark.parametrize("mode", ["open", "pods"])
def test_one_group_of_all_is_plain_fedavg(tmp_path, mode):
    counts, versions = [500, 300, 200, 70], []
    sites = with_trainer(tmp_path, HALFWAY, [{"says": n, "train_s": n} for n in counts])
    hooks = Hooks(on_version=lambda _time, _version, values: versions.append(values))
    simulate(tmp_path, hooks, job=custom_job(12, min_size=4, mode=mode), **sites)
    assert len(versions) == 13
    for before, after in pairwise(versions):
        fits = [np.sin(before * n / 200) + before / 2 + 0.1 for n in counts]
        np.testing.assert_allclose(after, np.average(fits, axis=0, weights=counts), atol=1e-6)


def test_slow_sites_keep_their_weight(tmp_path):
    sites = constants(tmp_path, *[("100 0", 1)] * 3, *[("100 1", 10)] * 3)
    simulation = simulate(tmp_path, job=custom_job(100), **sites)
    landed = list(summary_of(simulation)["updates"].values())
    assert min(landed[:3]) > 5 * max(landed[3:])
    np.testing.assert_allclose(model_of(simulation)["w"], 0.5, atol=0.05)


@pytest.mark.parametrize("value", [20, 50_000, -3e12])
def test_values_beyond_the_range_widen_it_and_never_land_clipped(tmp_path, value):
    sites = constants(tmp_path, (f"1 {value}", 1), (f"1 {value}", 1), ("2 0", 1))
    simulation = simulate(tmp_path, job=custom_job(1), **sites)
    np.testing.assert_allclose(model_of(simulation)["w"], value / 2, rtol=1e-6)


def test_a_model_near_zero_keeps_room_for_its_sites_steps(tmp_path):
    sites = constants(tmp_path, ("1 1", 1), ("1 -1", 1), ("1 0", 1))
    simulation = simulate(tmp_path, job=custom_job(60), **sites)
    assert sum(line["event"] == "expired" for line in simulation.log("timeline")) <= 2
    np.testing.assert_allclose(model_of(simulation)["w"], 0, atol=1e-5)


def test_a_site_with_nan_stops_and_the_others_finish(tmp_path):
    sites = constants(tmp_path, *[("100 1", 1)] * 3, ("100 nan", 1))
    simulation = simulate(tmp_path, job=custom_job(20), **sites)
    assert "NaN" in simulation.history.errors["site-3"]
    assert summary_of(simulation)["state"] == "done"
    np.testing.assert_allclose(model_of(simulation)["w"], 1, atol=1e-3)


def test_a_failure_that_leaves_too_few_sites_is_an_error(tmp_path):
    sites = constants(tmp_path, *[("100 1", 1)] * 2, ("100 inf", 1))
    simulation = simulate(tmp_path, job=custom_job(20), **sites)
    assert "site-2 failed" in summary_of(simulation)["cause"]
    assert simulation.clock.now < 60


FROZEN = """
    class Trainer:
        samples = 100
        def __init__(self, path):
            pass
        def initial(self):
            frozen = {"ids": np.array([2**40 + 1, 7]), "running_var": np.float32([1e-4, 50])}
            return frozen | {"w": np.float32([0, 0.3]), "batches": np.array(0)}
        def fit(self, weights):
            weights["w"][0] = 1
            return weights | {"batches": weights["batches"] + 9}
"""


def test_what_no_site_trains_stays_exact(tmp_path):
    sites = with_trainer(tmp_path, FROZEN, [{"says": "", "train_s": s} for s in (1, 2, 3, 4)])
    model = model_of(simulate(tmp_path, job=custom_job(10), **sites))
    assert model["ids"].tolist() == [2**40 + 1, 7]
    np.testing.assert_array_equal(model["running_var"], np.float32([1e-4, 50]))
    assert model["w"][1] == np.float32(0.3)
    assert model["batches"] > 40
