"""The two leaks, each run with and without what stops it."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from rich.text import Text

from fedq.job import Privacy
from fedq.protocol.node import Array
from fedq.tasks.metrics import auc
from fedq.tasks.network import Network
from fedq_scenarios.demos.inversion.leaks import guess_records, regress_sums, suspicion
from fedq_scenarios.demos.inversion.observed import Observed
from fedq_scenarios.demos.narration import Cell, heading, say, table, waiting
from fedq_scenarios.generated.people import TARGET, People, generate_people

_TASK = {"target": TARGET, "labels": [0, 1]}
_OPEN = {"privacy": {"dp": False}, "groups": {"mode": "open"}}
_PODS = {"privacy": {"dp": False}, "groups": {"mode": "pods"}}

# One step of a neural network.
TRIO, BATCH, UNITS, RECORD_VARIANTS = dict.fromkeys("abc", 300), 3, 1024, 36
_ONE_STEP = {
    "task": {"kind": "mlp", "hidden": [UNITS], **_TASK},
    "training": {"updates": 1, "steps": 1, "batch_size": BATCH, "l2": 0},
}
# Many small steps of a logistic regression.
SITES, PEOPLE, VARIANTS = 9, 100, 300
_MANY_STEPS = {
    "task": {"kind": "logistic", **_TASK},
    "training": {"updates": 20, "steps": 1, "learning_rate": 0.003},
}


class Rebuilt(NamedTuple):
    best_guess: str
    # Where that record really is: its site and line.
    found_at: tuple[str, int] | None
    records: int


class Recovered(NamedTuple):
    sums: int
    cosine: float
    auc: float


def run(seed: int = 0) -> None:
    heading("Why updates are masked, and why masks are not enough")
    say(
        "All people here are generated. The jobs run on fedq's own site and aggregator logic, in "
        "virtual time, and the demo holds the aggregator's keys."
    )
    with tempfile.TemporaryDirectory() as folder:
        _tell_of_records(Path(folder) / "records", seed)
        _tell_of_sums(Path(folder) / "sums", seed)


def _tell_of_records(folder: Path, seed: int) -> None:
    heading("1. One update can give a patient's record away")
    say(
        f"{len(TRIO)} sites each take one gradient step of a neural network, on {BATCH} patients. "
        "Dividing a hidden unit's weight update by its bias update gives a guess at a patient's "
        f"{RECORD_VARIANTS} genotypes. A record counts as rebuilt if every one is right."
    )
    with waiting("training"):
        results = rebuild_records(folder, seed)
    rows: list[list[Cell]] = [
        [
            held,
            Text(found.best_guess, "red" if found.found_at else "dim"),
            "{}.csv:{}".format(*found.found_at) if found.found_at else "nobody",
            str(found.records),
        ]
        for held, found in results.items()
    ]
    table(["from", "the most believable guess", "which is", "rebuilt"], rows, words=3)
    say(
        "Masks hide a site's update, but their sum must be opened. It hides whose record is whose, "
        "yet a sum over few patients can still give records away. DP-SGD bounds that, with or "
        "without masks. By default fedq uses both."
    )


def rebuild_records(folder: Path, seed: int) -> dict[str, Rebuilt]:
    people = generate_people(folder, TRIO, variants=RECORD_VARIANTS, held_out=0, seed=seed)
    records = _records(people)
    exact = Observed(_ONE_STEP | _PODS, people, folder / "exact", seed)
    private = Observed(_ONE_STEP, people, folder / "private", seed)

    def rebuild(run: Observed, update: Array) -> Rebuilt:
        guesses = ["".join(map(str, guess)) for guess in guess_records(run, update)]
        return Rebuilt(guesses[0], records.get(guesses[0]), len(records.keys() & guesses))

    site, landing = next(iter(TRIO)), exact.ledger[0]
    return {
        "a bare update": rebuild(exact, exact.unmasked[site]),
        "its masked upload": rebuild(exact, exact.read(landing, site)),
        "the group's sum": rebuild(exact, exact.read(landing, *TRIO)),
        "bare, with DP-SGD": rebuild(private, private.unmasked[site]),
        "sum, with DP-SGD": rebuild(private, private.read(private.ledger[0], *TRIO)),
    }


def _records(people: Mapping[str, People]) -> dict[str, tuple[str, int]]:
    return {
        "".join(line.split(",")[:-1]): (name, number)
        for name, each in people.items()
        for number, line in enumerate(each.cohort.read_text(encoding="utf-8").splitlines(), 1)
    }


def _tell_of_sums(folder: Path, seed: int) -> None:
    heading("2. Many sums can give a site away")
    say(
        f"{SITES} sites of {PEOPLE} people take small steps on {VARIANTS} variants, always masked. "
        "The aggregator knows who was in each sum, so it solves for each site's typical update by "
        "least squares. Then it tests whether a person whose genotypes it holds took part there."
    )
    with waiting("training"):
        results = recover_sites(folder, seed)
    rows = ([job, str(r.sums), f"{r.cosine:.2f}", f"{r.auc:.2f}"] for job, r in results.items())
    table(["job", "sums", "site's update (cosine)", "who took part (AUC)"], rows)
    say(
        "The cosine compares how each site is found to differ from the others with how it really "
        "does: 1 is exact. An AUC of 0.5 is a coin toss, and 1 is certainty."
    )
    say(
        "Pods are fixed teams, so the sums show only each pod's mean; they still tell on the "
        "people in a pod. Differential privacy protects each person, though some of what a whole "
        "site has in common still shows. That is why it is the default, and why a job without it "
        "must choose between pods and open groups."
    )


def recover_sites(folder: Path, seed: int) -> dict[str, Recovered]:
    sizes = {f"site{number + 1}": PEOPLE for number in range(SITES)}
    people = generate_people(folder, sizes, variants=VARIANTS, held_out=3 * PEOPLE, seed=seed)
    jobs: dict[str, Mapping[str, Any]] = {
        "open groups, no DP": _OPEN,
        "pods, no DP": _PODS,
        f"open groups, ε = {Privacy().epsilon:g}": {},
    }
    return {
        label: _recover(Observed({**_MANY_STEPS, **job}, people, folder / str(number), seed))
        for number, (label, job) in enumerate(jobs.items())
    }


def _recover(run: Observed) -> Recovered:
    found, network = regress_sums(run), Network(run.typical_model(), run.schema.link)
    real, aucs = [], []
    for update, each in zip(found, run.people.values(), strict=True):
        members, others = run.examples(each.cohort), run.examples(each.held_out)
        real.append(-network.gradient(members))
        suspected = np.arange(len(others)) < len(members)
        groups = members, others[suspected]
        scores = [suspicion(network, update, others[~suspected], group) for group in groups]
        took_part = np.concatenate(scores).argsort() < len(members)
        aucs.append(auc(1.0 - took_part, 1.0 * took_part)["auc"])
    cosines = (_directions(found) * _directions(np.array(real))).sum(axis=1)
    return Recovered(len(run.ledger), float(cosines.mean()), float(np.mean(aucs)))


def _directions(updates: Array) -> Array:
    """Of each site's difference from the mean."""
    apart = updates - updates.mean(axis=0)
    directions: Array = apart / np.linalg.norm(apart, axis=1, keepdims=True)
    return directions
