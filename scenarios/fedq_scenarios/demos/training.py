"""`fedq demo`: private training by real processes, with a slow site and one that drops out."""

import os
import shlex
import signal
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

import tomli_w
from rich.text import Text

from fedq.contract import Weights
from fedq.job import Job, parse_job
from fedq.runtime.exports import read_log
from fedq.runtime.store import Store
from fedq.tasks.model import Model, load
from fedq.tasks.network import initial_weights
from fedq.tasks.scoring import Scorer
from fedq_aggregator.report import write_report
from fedq_scenarios.demos.folder import start_afresh
from fedq_scenarios.demos.narration import heading, say, show, table, waiting
from fedq_scenarios.generated.people import TARGET, People, generate_people
from fedq_scenarios.local.federation import LocalFederation, Summary
from fedq_scenarios.local.nursery import Nursery
from fedq_scenarios.local.workspace import Plan
from fedq_scenarios.results.losses import kept_weights, table_scorer, write_losses

COHORTS = {"north": 2400, "east": 2000, "south": 1600, "west": 1200, "alps": 800, "island": 500}
SLOW, FLAKY = "alps", "island"
VARIANTS, HELD_OUT = 30, 1000
JOB = {"task": {"kind": "logistic", "target": TARGET}, "training": {"updates": 12}}

# The flaky site is down between these shares of the job's updates.
_KILLED_AT, _BACK_AT = 0.25, 0.5
_PAUSED_S, _RUNNING_S = 0.4, 0.03
_COLUMN = 8


def run(out: Path) -> None:
    start_afresh(out)
    job = parse_job(JOB)
    with closing(Nursery(len(COHORTS))) as nursery:
        _introduce(job)
        people = generate_people(out / "cohorts", COHORTS, variants=VARIANTS, held_out=HELD_OUT)
        (out / "cohorts" / "job.toml").write_text(tomli_w.dumps(JOB), encoding="utf-8")
        plan = Plan(job, {name: each.cohort for name, each in people.items()})
        with LocalFederation(plan, out, nursery=nursery) as federation:
            federation.start()
            summary = _follow(federation)
    model = load(out)
    _compare(model, people)
    _write_losses(out, model, people)
    say(
        f"No record and no single update left a site in the clear. No site spent more than "
        f"ε = {max(summary['epsilon'].values()):.2f} of its {job.privacy.epsilon:g}."
    )
    predict = shlex.join(["fedq", "predict", str(out), str(people[FLAKY].held_out)])
    show(Text("Open     ", "bold"), str(write_report(out)))
    show(Text("Predict  ", "bold"), predict)
    show(Text("Next     ", "bold"), "fedq demo secure-sum, fedq demo inversion, fedq demo gwas")


def _introduce(job: Job) -> None:
    heading("Six biobanks train one model, and their data stays where it is")
    say(
        f"The model predicts a disease from {VARIANTS} genetic variants. Each site's generated "
        "people have an ancestry of their own, which lacks some of the variants. The sites, the "
        f"aggregator and the MQTT broker are real processes. One site, {SLOW}, is slow. Another, "
        f"{FLAKY}, will be killed and come back."
    )
    say(
        f"There are no rounds. Any {job.groups.min_size} or more sites that are ready form a "
        "group, and only the sum of their masked updates is opened. Each line is a group that "
        "landed. Differential privacy is on."
    )


def _follow(federation: LocalFederation) -> Summary:
    """Shows the groups as they land, while it troubles two of the sites."""
    ledger = federation.workspace.out / "ledger.jsonl"
    with waiting("the sites are joining, and agreeing on how to scale their columns"):
        while not (ledger.exists() and ledger.stat().st_size) and not federation.poll(_RUNNING_S):
            pass
    names = "".join(name.center(_COLUMN) for name in COHORTS).rstrip()
    show(Text(f"{'time':>8}{'version':>9}  {names}", "dim"))
    trouble, shown = _Trouble(federation), 0
    while True:
        summary, lines = federation.poll(_RUNNING_S), read_log(ledger)
        for line in lines[shown:]:
            _show_group(line, down=FLAKY if trouble.flaky == "down" else None)
        if summary:
            show()
            return summary
        shown = len(lines)
        trouble.advance(landed=sum(len(line["sites"]) for line in lines))


class _Trouble:
    def __init__(self, federation: LocalFederation) -> None:
        self._federation = federation
        self._target = federation.plan.job.training.updates * len(COHORTS)
        self.flaky: Literal["up", "down", "back"] = "up"
        self._paused, self._switch_s = False, 0.0

    def advance(self, landed: int) -> None:
        if self.flaky == "up" and landed >= _KILLED_AT * self._target:
            self._federation.kill(FLAKY)
            self.flaky = "down"
            _announce(f"{FLAKY} is killed; the others carry on", "red")
        elif self.flaky == "down" and landed >= _BACK_AT * self._target:
            self._federation.start(FLAKY)
            self.flaky = "back"
            _announce(f"{FLAKY} starts again, from its own disk", "green")
        # The slow site's process is paused most of the time, as on an overloaded machine.
        if time.monotonic() >= self._switch_s and (pid := self._federation.pids.get(SLOW)):
            self._paused = not self._paused
            self._switch_s = time.monotonic() + (_PAUSED_S if self._paused else _RUNNING_S)
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGSTOP if self._paused else signal.SIGCONT)


def _show_group(line: Mapping[str, Any], down: str | None) -> None:
    row = Text(f"{line['time_s']:6.1f} s{line['version']:9}  ")
    for name in COHORTS:
        mark = ("●", "cyan") if name in line["sites"] else (" " if name == down else "·", "dim")
        row.append(mark[0].center(_COLUMN), mark[1])
    row.rstrip()
    show(row)


def _announce(news: str, colour: str) -> None:
    show(" " * 22, Text(news, colour))


def _compare(federated: Model, people: Mapping[str, People]) -> None:
    metadata = federated.metadata
    judges = [Scorer(metadata, each.held_out) for each in people.values()]

    def aucs(weights: Weights) -> list[float]:
        by_site = [judge.metrics(weights)["auc"] for judge in judges]
        return [*by_site, fmean(by_site)]

    def row(label: str, count: int, found: list[float], style: str = "") -> list[Text]:
        cells = label, f"{count:,}", *(f"{auc:.3f}" for auc in found)
        return [Text(cell, style) for cell in cells]

    own = {name: aucs(Scorer(metadata, each.cohort).fit()) for name, each in people.items()}
    pooled = aucs(Scorer(metadata, *(each.cohort for each in people.values())).fit())
    together, everyone = aucs(federated.weights), sum(COHORTS.values())
    heading(f"AUC on {HELD_OUT:,} held-out people from each site (0.5 is chance, 1 is perfect)")
    table(
        ["model", "people", *people, "mean"],
        [
            *(row(f"{name} alone", COHORTS[name], found) for name, found in own.items()),
            row("federated", everyone, together, "bold cyan"),
            row("all pooled", everyone, pooled),
        ],
    )
    means = [found[-1] for found in own.values()]
    say(
        f"The federated model scores {together[-1]:.3f}, and the sites' own {min(means):.3f} to "
        f"{max(means):.3f}. Copying every record to one place, with no privacy, gives "
        f"{pooled[-1]:.3f}."
    )


def _write_losses(out: Path, model: Model, people: Mapping[str, People]) -> None:
    """The report's loss curve, which only a holder of all the data can draw."""
    score = table_scorer((each.cohort for each in people.values()), model.metadata)
    with Store(out / "state") as store:
        versions = {0: initial_weights(model.schema.sizes)} | dict(kept_weights(store))
    write_losses(out, score, versions.items())
