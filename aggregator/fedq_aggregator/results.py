"""A job's result files."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from safetensors.numpy import save_file

from fedq.contract import Charge, Findings, decode
from fedq.errors import FedqError
from fedq.job import Job
from fedq.protocol.layout import Layout, Setup
from fedq.protocol.node import Array, Stored
from fedq.runtime.exports import replace_file, write_json
from fedq_aggregator.core.aggregator import Aggregator
from fedq_aggregator.core.model import version_key
from fedq_aggregator.core.training import TrainingRecord

RESULTS_VERSION = 1
LOGS = ("ledger", "timeline", "metrics")


@dataclass(frozen=True)
class SavedModel:
    layout: Layout
    values: Array
    metadata: dict[str, str]

    def write(self, path: Path) -> str:
        """Returns the file's SHA-256."""
        weights = {n: np.asarray(w) for n, w in self.layout.split(self.values, copy=False).items()}
        replace_file(path, lambda draft: _save(weights, self.metadata, draft))
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()


def _save(weights: dict[str, Array], metadata: dict[str, str], path: Path) -> None:
    save_file(weights, path, metadata or None)
    if len(metadata) > 1:
        # safetensors writes metadata in a random order, and equal models must hash alike.
        with path.open("r+b") as file:
            size = int.from_bytes(file.read(8), "little")
            header = msgspec.json.encode(msgspec.json.decode(file.read(size)), order="sorted")
            file.seek(8)
            file.write(header.ljust(size))


@dataclass(frozen=True)
class Results:
    """Taken between two steps of the aggregator, to be written at leisure from any thread."""

    job: Job
    summary: dict[str, Any]
    charges: dict[str, tuple[Charge, ...]]
    model: SavedModel | None
    findings: Findings | None

    @classmethod
    def of(cls, aggregator: Aggregator) -> "Results":
        federation, course = aggregator.federation, aggregator.course
        sites, training = federation.sites, course.training
        summary = {
            "format": RESULTS_VERSION,
            "state": ("failed" if course.end.failed else "done") if course.end else "unfinished",
            "cause": course.failure,
            "version": training.model.record.version if training else 0,
            "model_sha256": None,
            "updates": {name: site.record.landed for name, site in sites.items()},
            "epsilon": None,
            "samples": {name: site.profile.samples for name, site in sites.items() if site.profile},
            "left": {name: site.record.state for name, site in sites.items() if site.gone},
            "time_s": federation.elapsed_s,
            "metrics": next(reversed(training.evaluation.record.history), None)
            if training
            else None,
            "received_bytes": {name: site.link.received_bytes for name, site in sites.items()},
            "sent_bytes": {name: site.link.sent_bytes for name, site in sites.items()},
            "dropped": dict(aggregator.host.dropped),
            "job": federation.job.to_table(),
        }
        model = None
        if training:
            model = SavedModel(
                training.model.layout, training.model.values, training.record.metadata
            )
        charges = {name: site.spent_on(federation.job_id) for name, site in sites.items()}
        return cls(federation.job, summary, charges, model, course.findings)

    def write(self, folder: Path) -> dict[str, Any]:
        summary = dict(self.summary)
        if self.model:
            summary["model_sha256"] = self.model.write(folder / "model.safetensors")
        if self.findings:
            summary |= self.findings.write(folder)
        if self.job.private:
            delta = self.job.privacy.delta
            summary["epsilon"] = {
                name: reported_epsilon(spent, delta) for name, spent in self.charges.items()
            }
        write_json(folder / "summary.json", summary)
        return summary


def reported_epsilon(charges: tuple[Charge, ...], delta: float) -> float | None:
    """None if a site reports what cannot be accounted: that must not cost everyone the results."""
    from fedq.privacy.accountant import epsilon

    try:
        return epsilon(charges, delta)
    except FedqError:
        return None


def kept_versions(stored: Stored) -> list[int]:
    return [int(key.rpartition("/")[2]) for key in stored.keys("version/")]


def kept_model(stored: Stored, version: int) -> SavedModel:
    raw, values = stored.record("training"), stored.array(version_key(version))
    if raw is None or values is None:
        kept = ", ".join(map(str, kept_versions(stored))) or "none"
        raise FedqError(f"Version {version} was not kept.", f"Kept versions: {kept}.")
    record = decode(raw, TrainingRecord)
    return SavedModel(decode(record.setup, Setup).layout, values, record.metadata)
