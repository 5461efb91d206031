"""From the state that a live run left to the files of a simulated one, in scenario seconds."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from fedq.protocol.node import Host, Stored
from fedq.provisioning.federation import FederationFolder
from fedq.runtime.endpoint import DEFAULT_CHUNK_BYTES
from fedq.runtime.exports import write_json
from fedq.runtime.shell import now_s
from fedq.runtime.store import Store
from fedq_aggregator.core.aggregator import Aggregator
from fedq_aggregator.core.setup import AggregatorSetup
from fedq_aggregator.results import LOGS, Results, kept_model, kept_versions
from fedq_scenarios.live.pace import compressed
from fedq_scenarios.live.proxy import Proxy
from fedq_scenarios.results.folder import LIVE, write_log
from fedq_scenarios.results.losses import kept_weights, scorer, write_losses
from fedq_scenarios.scenario import AGGREGATOR, Scenario

_TIMES = ("time_s", "ticket_s", "trained_s")


def federation_of(out: Path) -> FederationFolder:
    return FederationFolder(out / LIVE / "parties" / AGGREGATOR)


def export_results(
    scenario: Scenario,
    speed: float,
    data: Mapping[str, Path],
    out: Path,
    links: Mapping[str, Proxy],
) -> float | None:
    """Once every process is gone. Returns the loss, where that is known."""
    with Store(out / LIVE / "state") as store:
        for name in LOGS:
            export_log(out, name, store.lines(name), speed)
        summary = _settle(scenario, speed, store, out)
        loss = _write_losses(scenario, data, store, out)
    summary |= {
        "time_s": min(summary["time_s"] * speed, scenario.duration_s),
        "speed": speed,
        "job": scenario.job,
        # The aggregator's own counts begin again each time that it does.
        "received_bytes": {name: link.sent_bytes for name, link in links.items()},
        "sent_bytes": {name: link.received_bytes for name, link in links.items()},
    }
    write_json(out / "summary.json", summary)
    return loss


def export_log(out: Path, name: str, lines: Iterable[bytes], speed: float) -> None:
    write_log(out / f"{name}.jsonl", (_stretched(msgspec.json.decode(s), speed) for s in lines))


def _stretched(line: dict[str, Any], speed: float) -> dict[str, Any]:
    def stretch(value: Any) -> Any:
        return list(map(stretch, value)) if isinstance(value, list) else round(value * speed, 4)

    return {key: stretch(value) if key in _TIMES else value for key, value in line.items()}


def _settle(scenario: Scenario, speed: float, store: Store, out: Path) -> dict[str, Any]:
    """A job that ended wrote its own results. Any other's are read from its state."""
    workspace = out / LIVE
    own = workspace / "summary.json"
    summary: dict[str, Any] = msgspec.json.decode(own.read_bytes()) if own.exists() else {}
    if summary.get("state") in ("done", "failed"):
        for path in workspace.iterdir():
            if path.suffix in (".safetensors", ".tsv"):
                path.replace(out / path.name)
        return summary
    federation, job = federation_of(out), compressed(scenario.job, speed)
    setup = AggregatorSetup(federation.identity, federation.membership().rosters, job)
    node = Aggregator(setup, Host(store, os.urandom, now_s()), DEFAULT_CHUNK_BYTES)
    return Results.of(node).write(out)


def _write_losses(
    scenario: Scenario, data: Mapping[str, Path], stored: Stored, out: Path
) -> float | None:
    versions = kept_versions(stored)
    score = versions and scorer(scenario, data, kept_model(stored, versions[-1]).metadata)
    return write_losses(out, score, kept_weights(stored)) if score else None
