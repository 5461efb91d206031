import re
from pathlib import Path

import pytest

from fedq.privacy.noise import Noise
from fedq_scenarios.demos.inversion.story import BATCH, rebuild_records, recover_sites
from support.command import fedq

MANUAL = (Path(__file__).parents[2] / "docs" / "demos.md").read_text("utf-8")


def check_records(counts):
    bare, masked, summed, private, private_sum = counts
    assert bare >= BATCH - 1 and summed > 0  # A batch may draw one patient twice.
    assert masked == private == private_sum == 0


def check_sites(cosines, aucs):
    assert cosines[0] > 0.8 and 0.3 < cosines[1] < 0.6 and cosines[2] < 0.35
    assert aucs[0] > aucs[1] > aucs[2] and aucs[0] > 0.65 and aucs[2] < 0.58


@pytest.fixture(scope="module")
def shown():
    done = fedq("demo", "inversion")
    assert not done.stderr
    return done.stdout


def test_only_updates_without_dp_or_masks_give_records_away(shown):
    check_records([int(count) for count in re.findall(r"[012]{36}  \S+ +(\d+)$", shown, re.M)])


def test_pods_and_dp_blunt_the_regression_as_the_manual_says(shown):
    pattern = r"(\d\.\d\d)[ |]+(\d\.\d\d)[ |]*$"
    figures, stated = (
        [float(x) for row in re.findall(pattern, text, re.M) for x in row]
        for text in (shown, MANUAL)
    )
    check_sites(figures[::2], figures[1::2])
    assert figures == pytest.approx(stated, abs=0.1)


def test_the_rebuilt_record_is_the_line_that_it_names(tmp_path):
    guess, (site, number), _ = rebuild_records(tmp_path, seed=1)["a bare update"]
    line = (tmp_path / f"{site}.csv").read_text().splitlines()[number - 1]
    assert line.startswith(",".join(guess))


def test_it_is_the_noise_that_stops_the_method(tmp_path, monkeypatch):
    monkeypatch.setattr(Noise, "perturb", lambda _, values, deviation: values.astype(float))
    assert rebuild_records(tmp_path, seed=1)["bare, with DP-SGD"].records > 0


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1, 6))
def test_the_claims_hold_for_other_people(tmp_path, seed):
    check_records([each.records for each in rebuild_records(tmp_path / "1", seed).values()])
    _, cosines, aucs = zip(*recover_sites(tmp_path / "2", seed).values(), strict=True)
    check_sites(cosines, aucs)
