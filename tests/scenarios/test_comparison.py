import json
import math
import random

import numpy as np
import pytest

from fedq_scenarios.scenario import SiteSpec
from fedq_scenarios.simulator import baselines
from support.command import fedq


def site(value, samples, train_s, windows=((0, math.inf),), model_bytes=0):
    spec = SiteSpec("s", train_s=train_s, latency_s=0, bytes_per_s=100)
    fit = lambda model: np.full_like(model, value)  # noqa: E731
    return baselines.Site(spec, samples, fit, list(windows), model_bytes, random.Random(0))


def test_a_baselines_transfer_resumes_across_outages():
    assert site(0, 1, 0, [(10, 13), (50, 99)], model_bytes=200).returns_s(0) == 51


def test_each_baseline_follows_its_own_rule():
    sites, start = [site(1, 1, 10), site(2, 3, 10), site(9, 4, 100)], np.zeros(1)
    for versions, (time_s, value) in (
        (baselines.wait_for_all(sites, start, 0), (100, 43 / 8)),
        (baselines.with_deadline(sites, start, 0, 20, 2), (20, 7 / 4)),
        (baselines.fedbuff(sites, start, 0, 2), (10, 7 / 4)),
    ):
        at_s, model = next(versions)
        assert (at_s, model[0]) == (pytest.approx(time_s, rel=0.1), pytest.approx(value))


def test_fedq_reaches_the_target_first_on_skewed_labels():
    rows = json.loads(fedq("scenario", "compare", "label-skew", "--json").stdout)["rows"]
    ours, everyone, *others = (row["time_to_target_s"] or math.inf for row in rows)
    assert ours < everyone / 10 < math.inf
    assert ours < min(others) / 4
