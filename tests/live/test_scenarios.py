"""`fedq scenario run --live` and its replay, through the installed command."""

import json
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import msgspec
import pytest
import tomli_w

from fedq.errors import FedqError
from fedq.runtime.exports import read_log
from fedq_aggregator import journal
from fedq_scenarios.api import replay_run
from fedq_scenarios.live.pace import compressed, default_speed
from fedq_scenarios.scenario import library, read_scenario
from support.command import fedq

slow = pytest.mark.slow


def scenario(sites, updates, features=10, min_size=3, **more):
    job = {
        "task": {"kind": "custom"},
        "training": {"updates": updates},
        "privacy": {"dp": False},
        "groups": {"mode": "open", "min_size": min_size},
    }
    return {
        "duration_s": 1e5,
        "job": job,
        "generated": {"features": features},
        "sites": sites,
        "expect": {"finished": True},
    } | more


def run_live(folder, table, speed, **options):
    (path := folder / "scenario.toml").write_text(tomli_w.dumps(table))
    out = folder / "out"
    done = fedq("scenario", "run", path, "--live", "--speed", speed, "--out", out, **options)
    return out, json.loads((out / "summary.json").read_text()), done


def events(*each):
    return [dict(zip(("at_s", "do", "who", "when"), event, strict=False)) for event in each]


@pytest.fixture(scope="module")
def eventful(tmp_path_factory):
    """Every kind of event and of fault, at a hundred times the speed."""
    befall = events(
        (0, "restart", "site-1", "uploading"),
        (40, "backup", "site-2"),
        (60, "disconnect", "site-3"),
        (90, "connect", "site-3"),
        (100, "wipe", "broker"),
        (120, "join", "late"),
        (140, "kill", "aggregator"),
        (160, "restart", "aggregator"),
        (200, "restore", "site-2"),
        (220, "damage", "site-3"),
        (240, "wipe", "site-1"),
        (260, "leave", "site-4"),
    )
    sites = [
        {"name": "site", "count": 4, "train_s": 20},
        {"name": "late", "train_s": 20, "online": [[0, 280], [300, 1e5]]},
    ]
    faults = {"loss": 0.02, "repeat": 0.1, "reorder": 0.05, "crash": 0.01, "until_s": 300}
    table = scenario(sites, updates=14, features=20_000, events=befall, faults=faults)
    table["expect"] |= {"max_loss": 0.9, "min_crashes": 5}
    out, summary, _ = run_live(tmp_path_factory.mktemp("live"), table, 100)
    return out, summary, befall


@pytest.fixture
def copy(eventful, tmp_path):
    return shutil.copytree(eventful[0], tmp_path / "copy")


def test_every_event_happens_and_times_are_the_scenarios(eventful):
    out, summary, befall = eventful
    incidents = {(i["do"], i["who"]): i["time_s"] for i in read_log(out / "incidents.jsonl")}
    assert all(incidents[event["do"], event["who"]] >= event["at_s"] for event in befall)
    assert summary["left"] == {"site-4": "left"}
    assert summary["updates"]["late"] > 0
    ledger, real = (read_log(folder / "ledger.jsonl") for folder in (out, out / "live"))
    assert [line["version"] for line in ledger] == list(range(1, summary["version"] + 1))
    assert [line["time_s"] for line in ledger] == pytest.approx([100 * r["time_s"] for r in real])
    assert min(line["time_s"] for line in ledger if "late" in line["sites"]) > 120 + 18
    assert summary["job"]["timing"]["stall_s"] == 5
    assert read_log(out / "losses.jsonl")[-1]["version"] == summary["version"]


def test_the_journal_replays_across_restarts(eventful):
    out, summary, _ = eventful
    said = fedq("scenario", "replay", out).stdout
    assert summary["model_sha256"] in said
    assert " starts of the aggregator" in said


def change_journal(out, kind, nth, change):
    with closing(sqlite3.connect(out / "live/state/state.db")) as db, db:
        rows = db.execute("SELECT number, line FROM lines WHERE log = 'journal'").fetchall()
        entries = [(n, msgspec.msgpack.decode(line, type=journal.Entry)) for n, line in rows]
        number, entry = [each for each in entries if isinstance(each[1], kind)][nth]
        line = msgspec.msgpack.encode(change(entry))
        db.execute("UPDATE lines SET line = ? WHERE number = ?", (line, number))


@pytest.mark.parametrize(
    ("kind", "nth", "change", "said"),
    [
        (journal.Poll, 39, lambda e: journal.Poll(e.now, b"other"), "differs at event 40"),
        (journal.Boot, 0, lambda e: msgspec.structs.replace(e, seed=bytes(32)), "differs at event"),
        (journal.Boot, 0, lambda e: msgspec.structs.replace(e, format=2), "newer fedq"),
        (journal.Poll, 9, lambda _: "junk", "journal .* is damaged"),
        (journal.Poll, 9, lambda _: journal.Full(), "ends at its limit"),
    ],
)
def test_a_replay_names_what_is_wrong_with_a_journal(copy, kind, nth, change, said):
    change_journal(copy, kind, nth, change)
    with pytest.raises(FedqError, match=said):
        replay_run(copy)


@pytest.mark.parametrize(
    ("name", "said"), [("ledger.jsonl", "at ledger line"), ("model.safetensors", "model.* differs")]
)
def test_a_replay_notices_changed_results(copy, name, said):
    (copy / name).write_bytes((copy / name).read_bytes()[:-9])
    with pytest.raises(FedqError, match=said):
        replay_run(copy)


def test_a_run_that_is_out_of_time_has_results_and_is_judged_in_scenario_seconds(tmp_path):
    sites = [{"name": "site", "count": 3, "train_s": 400}]
    table = scenario(sites, updates=1000, duration_s=8000, expect={"max_gap_s": 300})
    out, summary, done = run_live(tmp_path, table, 2000, ok=False)
    assert "expected max_gap_s = 300" in done.stderr
    assert (summary["state"], summary["time_s"]) == ("unfinished", 8000)
    assert summary["model_sha256"] in replay_run(out)


def test_a_trainer_that_fails_is_named(tmp_path):
    (tmp_path / "bad.py").write_text("def make(path):\n    raise ValueError\n")
    table = scenario([{"name": "site", "count": 3}], updates=2, trainer="bad.py:make")
    assert re.search(
        r"site-\d failed: .*ValueError", run_live(tmp_path, table, 100, ok=False)[2].stderr
    )


@pytest.mark.parametrize(
    ("megabytes", "bytes_per_s", "up_s"), [(12, 4e6, 2.5), pytest.param(100, 10e6, 2.5, marks=slow)]
)
def test_an_update_resumes_over_a_link_that_keeps_breaking(tmp_path, megabytes, bytes_per_s, up_s):
    flaky = {"bytes_per_s": bytes_per_s, "online": [[0, up_s]], "period_s": up_s * 1.2}
    sites = [
        {"name": "a-steady", "train_s": 0, "bytes_per_s": 1e9},
        {"name": "flaky", "train_s": 0, **flaky},
    ]
    table = scenario(sites, updates=1, features=megabytes * 250_000, min_size=2, duration_s=200)
    _, summary, _ = run_live(tmp_path, table, 1)
    resent = summary["received_bytes"]["flaky"] / (megabytes * 1e6) - 1
    print(f"{megabytes} MB: {resent:.1%} resent")
    assert summary["updates"]["flaky"] == 1
    assert 0 < resent < 0.2


@pytest.mark.parametrize("kilobytes", [300, pytest.param(2000, marks=slow)])
def test_a_slow_link_and_long_training_outlast_the_keepalive(tmp_path, kilobytes):
    """At this speed the keepalive is 2 s, the link carries 100 KB/s, and training takes 4 s."""
    sites = [
        {"name": "a-near", "train_s": 0},
        {"name": "far", "train_s": 60, "bytes_per_s": 100e3 / 15},
    ]
    table = scenario(sites, updates=1, features=kilobytes * 250, min_size=2, duration_s=2500)
    out, summary, _ = run_live(tmp_path, table, 15)
    assert summary["updates"]["far"] == 1
    assert summary["received_bytes"]["far"] < 1.2 * kilobytes * 1000
    log = (out / "live/parties/far/log.txt").read_text()
    assert "broke'" not in log
    assert "silent" not in log


def test_compression_keeps_timings_that_a_busy_machine_can_meet():
    found = read_scenario("straggler")
    timing = compressed(found.job, default_speed(found)).timing
    assert default_speed(found) == 66
    assert (timing.stall_s, timing.expire_s, timing.silence_s) == (5 / 66, 86400 / 66, 1.0)
    assert compressed(found.job, 1) == found.job


@slow
@pytest.mark.timeout(1500)
@pytest.mark.parametrize("name", sorted(library().keys() - {"a-week", "label-skew"}))
def test_the_library_passes_live_and_replays(name, tmp_path):
    fedq("scenario", "run", name, "--live", "--out", tmp_path, timeout=1400)
    fedq("scenario", "replay", tmp_path)


@slow
def test_the_manuals_example(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "live.md").read_text("utf-8")
    for line in page.split("```sh\n")[1].split("```")[0].splitlines():
        said = fedq(*line.split()[1:], cwd=tmp_path).stdout
    assert said.startswith("Reproduced")
