"""Times one update from every site, through real processes, with every protection on."""

import json
import os
import subprocess
import time
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from fedq.errors import FedqError
from fedq.job import parse_job
from fedq.runtime.exports import read_log
from fedq_scenarios.bench import idle, usage
from fedq_scenarios.local.federation import LocalFederation
from fedq_scenarios.local.workspace import Plan
from fedq_scenarios.scenario import AGGREGATOR, BROKER


def passes_for(sites: int, parameters: int) -> int:
    """Enough for a few seconds of steady running."""
    return max(5, round(4 / (sites * (0.002 + 1.5e-8 * parameters))))


def measure(sites: int, parameters: int, bits: int, passes: int, folder: Path) -> dict[str, Any]:
    paths = {f"site{number}": folder / f"{number}.txt" for number in range(sites)}
    for number, path in enumerate(paths.values()):
        path.write_text(f"{number} {parameters}")
    job = {
        "task": {"kind": "custom"},
        "training": {"updates": passes},
        # Noise is the trainer's work. Without it the memory term is on, which costs more here.
        "privacy": {"dp": False},
        "groups": {"mode": "open", "bits": bits},
    }
    plan, out = Plan(parse_job(job), paths, f"{idle.__file__}:Idle", None), folder / "out"
    peaks: dict[str, int] = {}
    busy: list[tuple[float, dict[str, float]]] = []

    def sample(status: dict[str, Any]) -> None:
        # Seldom, since it takes its time from the same cores.
        if busy and time.monotonic() - busy[-1][0] < sites / 25:
            return
        for name, pid in federation.pids.items():
            peaks[name] = max(peaks.get(name, 0), usage.peak_mb(pid))
        used = {name: usage.cpu_s(pid) for name, pid in federation.pids.items()}
        everyone = sum(map(bool, used.values())) == sites + 2
        if everyone and status["landed"] >= sites and status["phase"] == "training":
            busy.append((time.monotonic(), used))

    with LocalFederation(plan, out) as federation:
        federation.start()
        summary = federation.wait(sample)
        broker = federation.broker.kind if federation.broker else None
    ledger = read_log(out / "ledger.jsonl")
    landed = np.array(list(accumulate(len(line["sites"]) for line in ledger))) / sites
    # The first fifth, and at least one pass, warms up.
    first = int(np.searchsorted(landed, max(1, passes / 5)))
    seconds = (ledger[-1]["time_s"] - ledger[first]["time_s"]) / (landed[-1] - landed[first])
    return {
        "broker": broker,
        "seconds": seconds,
        **_cpu(busy, seconds),
        "aggregator_peak_mb": peaks[AGGREGATOR],
        "site_peak_mb": max(peaks[name] for name in paths),
        "uploaded_mb": sum(summary["received_bytes"].values()) / landed[-1] / 1e6,
        "downloaded_mb": sum(summary["sent_bytes"].values()) / landed[-1] / 1e6,
        "mean_group_size": sites * landed[-1] / len(ledger),
    }


def _cpu(busy: list[tuple[float, dict[str, float]]], seconds: float) -> dict[str, float]:
    if len(busy) < 2:
        return {}
    (start_s, before), (stop_s, after) = busy[0], busy[-1]
    used = {name: (after[name] - before[name]) / (stop_s - start_s) * seconds for name in after}
    return {
        "cpu_s": sum(used.values()),
        "aggregator_cpu_s": used[AGGREGATOR],
        "broker_cpu_s": used[BROKER],
    }


def measure_flower(python: Path, mode: str, sites: int, parameters: int, rounds: int) -> Any:
    script = Path(__file__).with_name("flower_peer.py")
    done = subprocess.run(
        [python, "-P", script, mode, str(sites), str(parameters), str(rounds)],
        capture_output=True,
        text=True,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
    )
    if done.returncode:
        raise FedqError(
            f"Flower did not run: {done.stderr.strip().rpartition(chr(10))[2]}",
            "Name the Python of an environment with flwr==1.42.0.",
        )
    return json.loads(done.stdout)
