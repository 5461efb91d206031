"""How a scenario turned out, simulated or live, and whether that is what it expected."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec

from fedq.runtime.exports import read_log
from fedq_scenarios.results.folder import write_log
from fedq_scenarios.scenario import Expect
from fedq_scenarios.schedule.agenda import Step


@dataclass(frozen=True)
class Outcome:
    folder: Path
    summary: dict[str, Any]
    # On all the sites' data; None for a GWAS or your own trainer.
    loss: float | None
    # A line for each expectation that was not met, and for each party that failed.
    unmet: list[str]


def conclude(
    out: Path, expect: Expect, incidents: list[Step], loss: float | None, errors: Mapping[str, str]
) -> Outcome:
    """Once the aggregator's results are in `out`."""
    lines = ({"time_s": round(i.at_s, 4), "do": i.do, "who": i.who} for i in incidents)
    write_log(out / "incidents.jsonl", lines)
    summary = msgspec.json.decode((out / "summary.json").read_bytes())
    ledger, timeline = (read_log(out / f"{name}.jsonl") for name in ("ledger", "timeline"))
    times = [line["time_s"] for line in ledger]
    found = {
        "finished": summary["state"] == "done",
        "min_versions": summary["version"],
        "min_updates_each": min(summary["updates"].values()),
        "max_loss": loss,
        "max_gap_s": max((b - a for a, b in pairwise(times)), default=None),
        "min_staleness": max((max(line["staleness"]) for line in ledger), default=0),
        "min_expired": sum(line["event"] == "expired" for line in timeline),
        "min_crashes": sum(i.do in ("kill", "restart", "crash", "wipe") for i in incidents),
    }
    unmet = [f"{party} failed: {cause}" for party, cause in errors.items()]
    for name, wanted in msgspec.structs.asdict(expect).items():
        if wanted is not None and not _meets(name, wanted, found[name]):
            shown = f"{value:.6g}" if isinstance(value := found[name], float) else value
            unmet.append(f"expected {name} = {wanted}, but found {shown}".replace("None", "none"))
    return Outcome(out, summary, loss, unmet)


def _meets(name: str, wanted: float, found: float | None) -> bool:
    if found is None or name == "finished":
        return found == wanted
    return found >= wanted if name.startswith("min_") else found <= wanted
