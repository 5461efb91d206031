"""Full-size runs. `pytest -m slow -s tests/scenarios/test_scale.py` shows the figures."""

import time

import psutil
import pytest

from fedq.job import parse_job
from fedq_scenarios.bench import idle
from fedq_scenarios.local.federation import LocalFederation
from fedq_scenarios.local.workspace import Plan
from fedq_scenarios.simulator.simulation import Hooks
from support.simulated import custom_job, simulate, summary_of

pytestmark = pytest.mark.slow


def test_memory_disk_and_files_stay_flat_over_ten_thousand_groups(tmp_path):
    paths = {name: tmp_path / name for name in "abc"}
    for seed, path in enumerate(paths.values()):
        path.write_text(f"{seed} 50000")
    plan = Plan(parse_job(custom_job(10_500)), paths, f"{idle.__file__}:Idle", None)
    out, marks = tmp_path / "out", {}

    def sample(status):
        mark = 10_000 if status["version"] >= 10_000 else 2_000 if status["version"] >= 2_000 else 0
        if mark and mark not in marks:
            processes = [psutil.Process(federation.pids[name]) for name in ("aggregator", "a")]
            marks[mark] = {
                "memory": [process.memory_info().rss for process in processes],
                "files": [process.num_fds() for process in processes],
                "arrays": len(list(out.glob("**/*.bin"))),
                "databases": sum(path.stat().st_size for path in out.glob("**/state.db")),
                "lines": sum(path.stat().st_size for path in out.glob("**/*.jsonl")),
            }

    with LocalFederation(plan, out) as federation:
        federation.start()
        federation.wait(sample)
    early, late = marks[2_000], marks[10_000]
    print(marks)
    assert all(b < a + 6e6 for a, b in zip(early["memory"], late["memory"], strict=True))
    assert all(b <= a + 2 for a, b in zip(early["files"], late["files"], strict=True))
    assert late["arrays"] <= early["arrays"] + 15  # Ten kept versions, and what is in flight.
    assert late["databases"] - early["databases"] < 1.3 * (late["lines"] - early["lines"])


@pytest.mark.parametrize("private", [False, True])
@pytest.mark.parametrize("count", [10, 100, 1000])
def test_many_simulated_sites_train(tmp_path, count, private):
    """Its figure is for the middle three fifths of the updates, so without joining and ending."""
    updates = max(10, 2000 // count)
    job = (
        {"task": {"kind": "custom"}, "training": {"updates": updates}}
        if private
        else custom_job(updates)
    )
    sites = [{"name": "site", "count": count, "link": {"up_s": 1800, "down_s": 600}}]
    cpu_s = {}
    hooks = Hooks(on_version=lambda _, version, __: cpu_s.update({version: time.process_time()}))
    run = simulate(tmp_path, hooks, job=job, sites=sites, duration_s=10**6)
    ledger = [line for line in run.log("ledger") if line["version"] in cpu_s]
    first, last = (ledger[len(ledger) * fifths // 5]["version"] for fifths in (1, 4))
    landed = sum(len(line["sites"]) for line in run.log("ledger")[first:last])
    each_ms = 1000 * (cpu_s[last] - cpu_s[first]) / landed
    print(f"{count} sites, DP {private}: {each_ms:.2f} ms an update")
    summary = summary_of(run)
    assert summary["state"] == "done"
    assert sum(summary["updates"].values()) > 0.9 * updates * count
