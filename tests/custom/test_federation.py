"""Custom models through the installed command."""

import json
from pathlib import Path

import numpy as np
import pytest
import tomli_w

from fedq import load
from support.command import fedq
from support.simulated import custom_job

TRAINERS = Path(__file__).with_name("trainers.py")


@pytest.fixture
def data(tmp_path):
    def write(scripts):
        paths = {name: tmp_path / f"{name}.json" for name in "abcdef"[: len(scripts)]}
        for path, script in zip(paths.values(), scripts, strict=True):
            path.write_text(json.dumps(script))
        return paths

    return write


@pytest.fixture
def run(data, tmp_path):
    def start(scripts, job=None, ok=True):
        (tmp_path / "job.toml").write_text(tomli_w.dumps(job or custom_job(1)))
        sites = [f"--site={name}={path}" for name, path in data(scripts).items()]
        options = ["--trainer", f"{TRAINERS}:Scripted", "--out", tmp_path / "out"]
        return fedq("run", tmp_path / "job.toml", *sites, *options, ok=ok, timeout=60)

    return start


@pytest.mark.parametrize(
    ("value", "samples"), [(20, 100), (50_000, 100), (0.5, 50_000), (0.123456, 1), (-3e12, 10**9)]
)
def test_no_weight_is_clipped_or_blurred(run, tmp_path, value, samples):
    run([{"value": value * share, "samples": samples} for share in (0.5, 1, 1.5)])
    np.testing.assert_allclose(load(tmp_path / "out").weights["w"], value, rtol=1e-6)


@pytest.mark.parametrize(
    ("fault", "shown"),
    [
        ({"value": float("nan")}, "NaN"),
        ({"raises": True}, "RuntimeError: disk on fire"),
    ],
)
def test_a_faulty_site_stops_and_the_others_finish(run, tmp_path, fault, shown):
    done = run([fault, *[{"value": 2, "awaits_failure": True}] * 3], custom_job(8))
    assert shown in done.stderr
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert list(summary["left"]) == ["a"]
    np.testing.assert_allclose(load(tmp_path / "out").weights["w"], 2, rtol=0.01)
    assert {path.read_text() for path in tmp_path.glob("*.built")} == {"built\n"}


@pytest.mark.parametrize(
    ("fault", "shown"), [({"raises": True}, "disk on fire"), ({"size": 4}, "`w` is float32[4]")]
)
def test_a_job_that_cannot_go_on_names_the_cause(run, fault, shown):
    assert shown in run([{"value": 2}, {"value": 2}, fault], ok=False).stderr


def test_by_default_a_trainer_without_a_charge_is_refused(run):
    done = run([{"value": 2}] * 3, {"task": {"kind": "custom"}}, ok=False)
    assert "fedq.Charge(rate, noise, steps)" in done.stderr
    assert "dp = false" in done.stderr


@pytest.mark.parametrize("bits", [32, 16, 8])
def test_batch_norm_stays_valid_under_stale_updates(data, tmp_path, bits):
    paths = data([{"value": value} for value in (1e-3, 1e-3, 1e-3, 1e-4, 1e-4, 1e-4)])
    sites = [
        {"name": name, "data": str(path), "train_s": 200 if name in "ef" else 10}
        | ({"link": {"up_s": 60, "down_s": 300}} if name in "cd" else {})
        for name, path in paths.items()
    ]
    scenario = {
        "job": custom_job(15, bits=bits),
        "sites": sites,
        "trainer": f"{TRAINERS}:BatchNorm",
    }
    scenario["expect"] = {"finished": True, "min_staleness": 1}
    (tmp_path / "stale.toml").write_text(tomli_w.dumps(scenario))
    fedq("scenario", "run", tmp_path / "stale.toml", "--out", tmp_path / "out")
    assert json.loads((tmp_path / "out/summary.json").read_text())["left"] == {}
    model = load(tmp_path / "out").weights
    assert (model["bn.running_var"] > 0).all()
    assert (model["bn.running_var"] < 0.1).all()
    assert model["bn.num_batches_tracked"].dtype == np.int64
    assert model["bn.num_batches_tracked"] > 10
