"""Random federations under random faults, which then heal. Every step is checked; so is the end."""

import logging
import random
import tempfile
import traceback
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import structlog

from fedq.errors import BrokenInvariantError
from fedq_scenarios.scenario import AGGREGATOR, BROKER, Scenario, parse_scenario
from fedq_scenarios.simulator.simulation import Simulation

# Long enough after healing for any of these jobs, and too short for anything to expire by age.
_HEALED_S = 40_000.0
_FAULTS_S = 900.0


@dataclass(frozen=True)
class Failure:
    seed: int
    cause: str
    scenario: str


def random_scenario(seed: int) -> Scenario:
    chance = random.Random(f"sweep/{seed}")
    names = [f"site-{number}" for number in range(chance.randint(3, 7))]
    job = _random_job(chance, len(names))
    large = job["task"]["kind"] == "custom" and chance.random() < 0.25
    table = {
        "description": f"Swept schedule {seed}.",
        "seed": seed,
        "duration_s": _FAULTS_S + _HEALED_S,
        "job": job,
        "generated": {"features": 20_000 if large else chance.randint(1, 6)},
        "sites": [_random_site(chance, name) for name in names],
        "faults": {
            kind: chance.choice([0, 0, round(chance.uniform(0, most), 3)])
            for kind, most in {"loss": 0.3, "repeat": 0.3, "reorder": 0.3, "crash": 0.15}.items()
        }
        | {"restart_s": chance.choice([0.1, 5, 30]), "until_s": _FAULTS_S},
        "events": sorted(_random_events(chance, names, job), key=lambda event: event["at_s"]),
        "expect": {"finished": True},
    }
    return parse_scenario(table, Path())


def _random_job(chance: random.Random, sites: int) -> dict[str, Any]:
    kind = chance.choices(["custom", "linear", "gwas-meta"], [16, 3, 1])[0]
    groups = {"min_size": chance.randint(2, min(sites, 4))}
    if kind == "gwas-meta":
        return {"task": {"kind": kind}, "groups": groups}
    return {
        "task": {"kind": kind} | ({"target": "y"} if kind == "linear" else {}),
        "training": {"updates": chance.choice([4, 8, 8, 20] if kind == "custom" else [4, 8])},
        "evaluation": {"holdout": chance.choice([0, 0.2]), "every": 2} if kind == "linear" else {},
        "privacy": {"dp": chance.random() < 0.3},
        "groups": groups
        | {"mode": chance.choice(["open"] * 3 + ["pods"]), "bits": chance.choice([32, 32, 16, 8])},
    }


def _random_site(chance: random.Random, name: str) -> dict[str, Any]:
    site = {
        "name": name,
        "rows": chance.choice([40, 100, 300]),
        "train_s": round(20 * 10 ** chance.random(), 1),
        "latency_s": chance.choice([0.005, 0.05, 0.6]),
        "bytes_per_s": chance.choice([2e4, 1e6, 1e8]),
    }
    if chance.random() < 0.5:
        changes = sorted(chance.sample(range(int(_FAULTS_S)), 2 * chance.randint(1, 4) + 1))
        site["online"] = list(zip(changes[::2], [*changes[1::2], 1e9], strict=True))
    return site


def _random_events(
    chance: random.Random, names: list[str], job: dict[str, Any]
) -> Iterator[dict[str, Any]]:
    def spell(who: str, first: str, then: str, **more: str) -> Iterator[dict[str, Any]]:
        start = chance.uniform(0, 0.8 * _FAULTS_S)
        stop = min(start + chance.choice([0.1, 3, 60, 300]), _FAULTS_S)
        yield {"at_s": round(start, 3), "do": first, "who": who, **more}
        yield {"at_s": round(stop, 3), "do": then, "who": who}

    for _ in range(chance.randint(0, 6)):
        who = chance.choice([*names, AGGREGATOR, AGGREGATOR, BROKER])
        cut = who != BROKER and chance.random() < 0.3
        yield from spell(who, *(("disconnect", "connect") if cut else ("kill", "restart")))
    for do, share in {"restart": 0.3, "damage": 0.08, "wipe": 0.04, "join": 0.15}.items():
        if chance.random() < share:
            when = "now" if do == "join" else chance.choice(["now", "uploading"])
            at_s = round(chance.uniform(0, _FAULTS_S), 3)
            yield {"at_s": at_s, "do": do, "who": chance.choice(names), "when": when}
    if chance.random() < 0.12:
        yield from spell(chance.choice(names), "backup", "restore")
    spare = len(names) > job["groups"]["min_size"] and job["groups"].get("mode") == "open"
    if spare and chance.random() < 0.2:
        at_s = round(chance.uniform(0, _FAULTS_S), 3)
        do, who = chance.choice(["leave", "kill"]), chance.choice(names)
        yield {"at_s": at_s, "do": do, "who": who, "when": chance.choice(["now", "uploading"])}


def check_schedule(seed: int) -> Failure | None:
    scenario = random_scenario(seed)
    with tempfile.TemporaryDirectory() as folder:
        try:
            simulation = Simulation(scenario, Path(folder))
            simulation.run()
            cause = _lack_of_progress(simulation)
        except BrokenInvariantError as broken:
            cause = str(broken)
        except Exception:
            cause = traceback.format_exc()
    return Failure(seed, cause, scenario.to_toml()) if cause else None


def _lack_of_progress(simulation: Simulation) -> str:
    node = simulation.aggregator.node
    if simulation.history.errors:
        return f"sites failed: {simulation.history.errors}"
    harmed = {
        e.who for e in simulation.scenario.events if e.do in ("damage", "restore", "wipe", "leave")
    }
    for why in (line["why"] for line in simulation.log("timeline") if line["event"] == "expired"):
        if why != "the job ended" and why.split()[0] not in (*harmed, "values"):
            return f"a group was lost: {why}"
    if node is None or node.ending is None:
        return "the job did not finish after the faults had healed"
    return f"the job failed: {node.ending.error.cause}" if node.ending.error else ""


def _silence_logs() -> None:
    """What tasks say of their faults is expected here, and a failure's scenario has stdout."""
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.CRITICAL))


def sweep(seeds: range, processes: int) -> Iterator[Failure | None]:
    pool = ProcessPoolExecutor(processes, get_context("spawn"), _silence_logs)
    try:
        yield from pool.map(check_schedule, seeds, chunksize=5)
    finally:
        pool.shutdown(cancel_futures=True)
