import json
import re
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedq import FedqError, run_scenario
from fedq.runtime.exports import read_log
from fedq_aggregator.report.lanes import coverage, lanes_of, merged
from fedq_aggregator.report.plot import HALF, Axis, Plot
from fedq_aggregator.report.records import read_run
from support.command import fedq

SCENARIO = {
    "job": {
        "task": {"kind": "logistic", "target": "y"},
        "training": {"updates": 8},
        "evaluation": {"holdout": 0.3, "every": 2},
    },
    "sites": [
        {"name": "steady", "count": 3, "rows": 900},
        {"name": "small", "rows": 300, "online": [[0, 200], [300, 9000]]},
    ],
    "events": [
        {"at_s": 350, "do": "kill", "who": "aggregator"},
        {"at_s": 400, "do": "restart", "who": "aggregator"},
    ],
}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return run_scenario(SCENARIO, tmp_path_factory.mktemp("run")).folder


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


def landing(version, time_s, sites, staleness=0.0):
    count = len(sites)
    return {
        "version": version,
        "time_s": time_s,
        "sites": sites,
        "staleness": [staleness] * count,
        "weights": [0.1] * count,
        "trained_s": [[time_s - 2, time_s - 1]] * count,
    }


def test_the_command_writes_one_page_that_loads_nothing(finished, report):
    assert fedq("report", finished).stdout == f"{finished / 'report.html'}\n"
    assert not re.search(
        r"http[s:]|url\(|@import|src=|href=", (finished / "report.html").read_text()
    )
    assert "default-src 'none'" in report(finished).root.findall("head/meta")[1].get("content")


def test_each_sites_figures_are_the_runs(finished, report):
    summary = json.loads((finished / "summary.json").read_text())
    parts = [
        part
        for line in read_log(finished / "ledger.jsonl")
        for part in zip(line["sites"], line["weights"], line["staleness"], strict=True)
    ]
    rows = report(finished).rows("Sites")
    assert [row["Site"] for row in rows] == sorted(summary["updates"])
    for row in rows:
        weights, staleness = np.array([part[1:] for part in parts if part[0] == row["Site"]]).T
        assert row["Updates"] == str(summary["updates"][row["Site"]])
        assert row["Share of the weight"] == f"{weights.sum() / sum(p[1] for p in parts):.1%}"
        assert row["Mean staleness"] == f"{staleness.mean():.2f}"
        assert row["ε spent"] == f"{summary['epsilon'][row['Site']]:.2f}"


def test_every_group_and_loss_is_drawn(finished, report):
    page, losses = report(finished), read_log(finished / "losses.jsonl")
    dots = [path.count("M") for path in page.paths("Timeline", "mark landed")]
    assert dots == [len(line["sites"]) for line in read_log(finished / "ledger.jsonl")]
    assert page.cards["Loss"] == f"{losses[-1]['loss']:.4g}"
    assert len(page.paths("Loss", "line first")[0].split()) == 2 * len(losses)
    (held_out,) = page.paths("Loss", "dots third")
    assert held_out.count("M") == len(read_log(finished / "metrics.jsonl"))


def test_outages_are_placed_when_they_happened(finished, report):
    run = read_run(finished)
    lanes = lanes_of(run)
    assert lanes["aggregator"].offline == [(350, 400)]
    assert lanes["aggregator"].moments == {"fault": [350]}
    start_s, stop_s = lanes["small"].offline[1]
    assert start_s == 200 and 300 < stop_s < 330
    online = float(report(finished).rows("Sites")[0]["Online"].removesuffix("%"))
    assert online == pytest.approx(100 * (1 - (stop_s - start_s) / run.duration_s), abs=1)


def test_without_incidents_outages_are_those_that_the_aggregator_saw(copy):
    for name in "incidents.jsonl", "run.json":
        (copy / name).unlink()
    lanes = lanes_of(read_run(copy))
    assert 200 < lanes["small"].offline[1][0] < 300
    assert lanes["aggregator"].moments == {"fault": [400]}


@pytest.mark.parametrize("duration_s", [0.01, 150])
def test_an_unfinished_run(tmp_path, report, duration_s):
    outcome = run_scenario({**SCENARIO, "duration_s": duration_s}, tmp_path)
    page = report(tmp_path)
    assert "had not ended" in page.text
    assert page.cards["Groups landed"] == str(outcome.summary["version"])


def test_a_run_killed_in_mid_line_before_any_summary(copy, report):
    (copy / "summary.json").unlink()
    whole = (copy / "ledger.jsonl").read_bytes()
    (copy / "ledger.jsonl").write_bytes(whole[:-40])
    assert report(copy).cards["Groups landed"] == str(whole.count(b"\n") - 1)


def test_a_failed_run_names_the_site(tmp_path, report):
    (tmp_path / "wrong.csv").write_text("a,b\n1,2\n")
    sites = [{"name": "good", "count": 2}, {"name": "bad", "data": str(tmp_path / "wrong.csv")}]
    run_scenario({"job": SCENARIO["job"], "sites": sites}, tmp_path / "out")
    page = report(tmp_path / "out")
    assert "The job failed" in page.text and "Site bad failed" in page.text
    assert page.paths("Timeline", "mark fault")


def test_names_stay_text(tmp_path, write_run, report):
    name = '"></title><script>alert(1)</script>&amp;'
    folder = tmp_path / '<img alt="x">'
    folder.mkdir()
    job = {"task": {"kind": "linear", "target": name}, name: {name: name}}
    summary = {"job": job, "left": {name: name}, "dropped": {name: 1}, "warnings": [name]}
    page = report(write_run(folder, summary, ledger=[landing(1, 5, [name, "b"])]))
    assert not {"script", "img"} & {element.tag for element in page.root.iter()}
    assert page.rows("Sites")[0]["Site"].startswith(name)
    assert page.root.findtext(".//h1") == folder.name


@pytest.mark.parametrize("sites", [5, 30, 1000])
def test_ten_thousand_groups_make_a_small_page(tmp_path, write_run, report, sites):
    random, names = np.random.default_rng(0), np.array([f"site-{n}" for n in range(sites)])
    ledger = [
        landing(n + 1, n + 2.0, random.choice(names, 3, False).tolist(), random.exponential())
        for n in range(10_000)
    ]
    timeline = [
        {"time_s": n / 2, "event": ("online", "offline")[n % 2], "site": random.choice(names)}
        for n in range(20_000)
    ]
    losses = [{"time_s": n, "loss": random.random()} for n in range(10_000)]
    page = report(write_run(tmp_path, {}, ledger=ledger, timeline=timeline, metrics=losses))
    assert page.size < 500_000
    assert len(page.rows("Sites")) == sites and page.cards["Groups landed"] == "10,000"
    assert len(page.paths("Timeline", "span online")) == min(sites, 30)


def test_a_thinned_line_keeps_its_spike():
    plot = Plot(Axis("", 0, 10_000), Axis("", 0, 1), HALF, 100)
    plot.line("line", np.arange(10_000), np.arange(10_000) == 4321)
    assert f" {plot.top} " in plot.marks[0] and len(plot.marks[0]) < 6000


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("summary.json", '{"format": 2}', "Upgrade fedq"),
        ("summary.json", "{", "summary.json is not a run's summary"),
        ("ledger.jsonl", '\n{"version": 1}\n', "ledger.jsonl, line 2, is damaged"),
        ("ledger.jsonl", json.dumps({**landing(1, 1, ["a"]), "weights": []}) + "\n", "length"),
    ],
)
def test_a_damaged_or_newer_file_is_named(copy, report, name, text, said):
    (copy / name).write_text(text)
    with pytest.raises(FedqError, match=said):
        report(copy)


def test_a_folder_without_a_run(tmp_path):
    assert "holds no run" in fedq("report", tmp_path / "nothing", ok=False).stderr


@settings(max_examples=40)
@given(st.lists(st.none() | st.floats(-1e308, 1e308), max_size=4), st.floats(0, 1e12))
def test_any_losses_are_drawn_inside_the_plot(tmp_path_factory, write_run, report, losses, time_s):
    page = report(
        write_run(
            tmp_path_factory.mktemp("losses"),
            {},
            ledger=[landing(1, time_s, ["a"], time_s)],
            timeline=[{"time_s": time_s, "event": "training"}],
            losses=[{"time_s": time_s, "loss": loss} for loss in losses],
        )
    )
    for path in page.paths("Loss", "line first"):
        assert all(0 <= float(number) <= HALF for number in path[1:-2].split())


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 10))))
def test_coverage_counts_overlapping_spans_once(pieces):
    spans = [(start, start + length) for start, length in pieces]
    taken = np.array([any(a <= second < b for a, b in spans) for second in range(40)])
    found = coverage(merged(spans), np.linspace(0, 40, 9))
    assert found == pytest.approx(taken.reshape(8, 5).mean(axis=1))
