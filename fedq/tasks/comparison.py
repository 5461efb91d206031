"""Local, federated, personalised and pooled models side by side. It needs every site's data."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from fedq.job import Job
from fedq.tasks.fitting import Fitter
from fedq.tasks.metrics import measure, measure_scores
from fedq.tasks.model import Model
from fedq.tasks.network import Network
from fedq.tasks.records import Records
from fedq.tasks.scoring import pool
from fedq.tasks.sources import read_source

MODELS = ("local", "federated", "personalised", "pooled")
EVERYONE = "all sites"  # No site's name has a space.

# By site, then by model, then by metric.
Comparison = dict[str, dict[str, dict[str, float]]]


def compare(job: Job, model: Model, sites: Mapping[str, Path]) -> Comparison:
    """On each site's held-out rows; then on all of them, each scored by its own site's models."""
    schema = model.schema
    splits = {name: Records(job, read_source(path)).split(schema) for name, path in sites.items()}
    pooled = Fitter(pool(train for train, _ in splits.values()), schema, job.training).alone()
    results: Comparison = {}
    scores = []
    for name, (train, held_out) in splits.items():
        fitter = Fitter(train, schema, job.training)
        models = fitter.alone(), model.weights, fitter.personalise(model.weights), pooled
        results[name] = {
            k: measure(schema, w, held_out) for k, w in zip(MODELS, models, strict=True)
        }
        scores.append([Network(w, schema.link).scores(held_out.inputs) for w in models])
    everyone = pool(held_out for _, held_out in splits.values())
    results[EVERYONE] = {
        kind: measure_scores(schema, np.concatenate(parts), everyone)
        for kind, parts in zip(MODELS, zip(*scores, strict=True), strict=True)
    }
    return results


def as_markdown(results: Comparison) -> str:
    """A table for each metric. A dash stands where a site's rows cannot give one."""
    width = max(map(len, results))
    tables = []
    for metric in reversed(results[EVERYONE]["pooled"]):
        rows = [[metric, *MODELS], ["-" * width, *["-" * 11 + ":"] * len(MODELS)]]
        for site, models in results.items():
            values = (models[kind].get(metric) for kind in MODELS)
            rows.append([site, *map(_figure, values)])
        lines = ([first.ljust(width), *(cell.rjust(12) for cell in rest)] for first, *rest in rows)
        tables.append("".join(f"| {' | '.join(line)} |\n" for line in lines))
    return "\n".join(tables)


def _figure(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.3f}" if 0.01 < abs(value) < 1e6 else f"{value:.2g}"
