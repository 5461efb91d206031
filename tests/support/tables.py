"""Generated tables, and plain FedAvg over a built-in task's two halves."""

import csv
from dataclasses import dataclass

import numpy as np

from fedq.job import parse_job
from fedq.tasks.model import Model
from fedq.tasks.scoring import Scorer

OPEN = {"privacy": {"dp": False}, "groups": {"mode": "open"}}


def make_job(kind, *, dp=False, task=(), **tables):
    return parse_job(
        {"task": {"kind": kind, "target": "y", **dict(task)}, **({} if dp else OPEN), **tables}
    )


def write_table(path, columns):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
    return path


def share_out(folder, columns, names="abc"):
    """Each site gets a run of the rows."""
    parts = np.array_split(np.arange(len(columns["y"])), len(names))
    return {
        name: write_table(
            folder / f"{name}.csv", {k: np.array(v)[rows] for k, v in columns.items()}
        )
        for name, rows in zip(names, parts, strict=True)
    }


def patients(rows=600, seed=0):
    """Columns u and v, and a 0/1 target y."""
    random = np.random.default_rng(seed)
    u, v = random.normal(size=(2, rows))
    return {"u": u, "v": v, "y": (2 * u - v + random.logistic(size=rows) > 0) * 1}


@dataclass
class Trained:
    start: object
    sites: dict
    learners: dict
    model: Model

    def metrics(self, *paths):
        return Scorer(self.model.metadata, *paths).metrics(self.model.weights)


def train(federation, job, paths, **more):
    start, sites = federation.run(job, paths, **more)
    learners = {name: site.learner(start.preparation) for name, site in sites.items()}
    for name, learner in learners.items():
        federation.notes[name].update(learner.notes)
    weights, samples = start.weights, [site.profile.samples for site in sites.values()]
    for _ in range(job.training.updates):
        fits = [learner.fit(dict(weights)) for learner in learners.values()]
        weights = {k: np.average([f[k] for f in fits], 0, samples).astype("f4") for k in weights}
    return Trained(start, sites, learners, Model(weights, start.metadata))
