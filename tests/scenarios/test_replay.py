import gzip
import hashlib
import json
import os
import shutil

import pytest

from fedq import FedqError, replay_run, run_scenario
from support.command import fedq


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    out = tmp_path_factory.mktemp("recorded") / "out"
    hashed = os.environ | {"PYTHONHASHSEED": "1"}
    fedq("scenario", "run", "aggregator-crash", "--out", out, "--seed", 5, env=hashed)
    return out


def test_a_run_replays_to_the_same_ledger_and_model(recorded):
    done = fedq("scenario", "replay", recorded, env=os.environ | {"PYTHONHASHSEED": "2"})
    digest = hashlib.sha256((recorded / "model.safetensors").read_bytes()).hexdigest()
    assert digest in done.stdout
    assert json.loads((recorded / "summary.json").read_text())["model_sha256"] == digest


def edit_trace(folder):
    lines = gzip.decompress((folder / "trace.tsv.gz").read_bytes()).splitlines(keepends=True)
    (folder / "trace.tsv.gz").write_bytes(gzip.compress(b"".join(lines[:100] + lines[101:])))


def edit(name, old, new):
    return lambda folder: (folder / name).write_bytes(
        (folder / name).read_bytes().replace(old, new)
    )


@pytest.mark.parametrize(
    ("change", "says"),
    [
        (edit_trace, "differs at event 100"),
        (edit("scenario.toml", b"seed = 5", b"seed = 6"), "differs at event"),
        (edit("ledger.jsonl", b'"version":7,', b'"version":70,'), "differs at ledger line 7"),
        (edit("model.safetensors", b"logistic", b"logistiC"), "model.safetensors differs"),
        (edit("run.json", b'"format": 1', b'"format": 2'), "newer fedq"),
    ],
)
def test_a_replay_names_the_first_difference(recorded, tmp_path, change, says):
    change(shutil.copytree(recorded, tmp_path / "copy"))
    assert says in fedq("scenario", "replay", tmp_path / "copy", ok=False).stderr


@pytest.mark.parametrize(
    ("header", "says"), [(b"", "an earlier fedq"), (b"# fedq 0.0.1\n", "fedq 0.0.1")]
)
def test_a_recording_from_another_version_says_so_if_it_differs(tmp_path, header, says):
    sites = [{"name": "site", "count": 3}]
    table = {"job": {"task": {"kind": "linear", "target": "y"}}, "sites": sites, "duration_s": 1}
    run_scenario(table, tmp_path)
    trace = tmp_path / "trace.tsv.gz"
    lines = gzip.decompress(trace.read_bytes()).splitlines(keepends=True)
    steps = [line for line in lines if not line.startswith(b"#")]
    trace.write_bytes(gzip.compress(b"".join([header, *steps])))
    assert f"{len(steps)} events" in replay_run(tmp_path)
    trace.write_bytes(gzip.compress(b"".join([header, *steps[1:]])))
    with pytest.raises(FedqError, match=f"(?s)recorded with {says}.*differs at event 1"):
        replay_run(tmp_path)


@pytest.mark.parametrize("name", ["summary.json", "run.json"])
def test_a_scenario_does_not_write_over_other_files(tmp_path, name):
    (tmp_path / name).write_text('{"mine": true}')
    (tmp_path / "data").mkdir()
    with pytest.raises(FedqError, match="new --out"):
        run_scenario("pods", tmp_path)
    assert (tmp_path / name).read_text() == '{"mine": true}'
    assert (tmp_path / "data").exists()


def test_a_scenario_replaces_its_results_but_not_the_data_that_it_reads(tmp_path):
    sites = [{"name": name} for name in "abc"]
    table = {"job": {"task": {"kind": "linear", "target": "y"}}, "sites": sites, "duration_s": 1}
    run_scenario(table, tmp_path)
    (tmp_path / "report.html").write_text("of the first run")
    run_scenario(table, tmp_path)
    assert not (tmp_path / "report.html").exists()
    sites[0]["data"] = str(kept := tmp_path / "data" / "a.csv")
    with pytest.raises(FedqError, match="would delete"):
        run_scenario(table, tmp_path)
    assert kept.exists()


def test_an_unmet_expectation_fails_the_command(tmp_path):
    text = fedq("scenario", "show", "pods").stdout + "min_versions = 5000\n"
    (tmp_path / "mine.toml").write_text(text)
    done = fedq("scenario", "run", tmp_path / "mine.toml", "--out", tmp_path / "out", ok=False)
    assert "expected min_versions = 5000" in done.stderr
