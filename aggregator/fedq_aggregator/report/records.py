"""What a report is drawn from. Any file may be missing, or still be growing."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from fedq.errors import FedqError
from fedq.provisioning.files import read_document

T = TypeVar("T")
Amount = Annotated[float, Meta(ge=0, le=1e15)]
Count = Annotated[int, Meta(ge=0, le=10**18)]
Seconds = Annotated[float, Meta(ge=-1e15, le=1e15)]
Measure = Annotated[float, Meta(ge=-1e308, le=1e308)] | None


class Summary(Struct):
    state: Literal["unfinished", "done", "failed"] = "unfinished"
    cause: str | None = None
    time_s: Seconds = 0.0
    job: dict[str, dict[str, Any]] = {}
    model_sha256: str | None = None
    updates: dict[str, Count] = {}
    samples: dict[str, Count] = {}
    epsilon: dict[str, Amount | None] | None = None
    left: dict[str, str] = {}
    received_bytes: dict[str, Count] = {}
    dropped: dict[str, Count] = {}
    # Of a GWAS.
    inflation: Measure = msgspec.field(default=None, name="lambda")
    variants: Count | None = None
    sites: list[str] = []
    people: dict[str, Count] = {}
    withheld: dict[str, Count] = {}
    withheld_columns: dict[str, Count] = {}
    warnings: list[str] = []

    def setting(self, table: str, key: str) -> Any:
        return self.job.get(table, {}).get(key)


class Landing(Struct, gc=False):
    version: Count
    time_s: Seconds
    sites: Annotated[list[str], Meta(min_length=1)]
    staleness: list[Seconds]
    weights: list[Amount]
    # For each site, from its order to train until its offer.
    trained_s: list[tuple[Seconds, Seconds]]

    def __post_init__(self) -> None:
        if not len(self.sites) == len(self.staleness) == len(self.weights) == len(self.trained_s):
            raise ValueError("Its lists differ in length")


class Event(Struct, gc=False):
    time_s: Seconds
    event: str
    site: str = ""
    sites: tuple[str, ...] = ()


class Incident(Struct, gc=False):
    time_s: Seconds
    do: str
    who: str


class Score(Struct):
    time_s: Seconds
    loss: Measure = None
    worst_site_loss: Measure = None
    accuracy: Measure = None
    auc: Measure = None


class _Scenario(Struct):
    mode: str


@dataclass(frozen=True)
class Run:
    folder: Path
    # "simulated" or "live", for a scenario.
    mode: str | None
    summary: Summary
    ledger: list[Landing]
    events: list[Event]
    incidents: list[Incident]
    evaluations: list[Score]
    losses: list[Score]

    @cached_property
    def sites(self) -> list[str]:
        named = {name for landing in self.ledger for name in landing.sites}
        return sorted({*self.summary.updates, *named, *(e.site for e in self.events if e.site)})

    @cached_property
    def duration_s(self) -> float:
        """The summary of a job that is still running lags its logs."""
        landed_s = max([1e-3, *(landing.time_s for landing in self.ledger)])
        ends_s = [event.time_s for event in self.events if event.event == "ended"]
        if self.summary.state == "done" and ends_s:
            return max(ends_s[-1], landed_s)
        return max(landed_s, self.summary.time_s, *(event.time_s for event in self.events))

    @property
    def began_s(self) -> float | None:
        """When the sites had joined and agreed on their columns, and training began."""
        return next((event.time_s for event in self.events if event.event == "training"), None)

    @property
    def is_gwas(self) -> bool:
        kind = self.summary.setting("task", "kind")
        return str(kind).startswith("gwas") if kind else (self.folder / "results.tsv").exists()


def read_run(folder: Path) -> Run:
    marks = "summary.json", "timeline.jsonl", "ledger.jsonl"
    if not any((folder / name).is_file() for name in marks):
        raise FedqError(
            f"{folder} holds no run: it has none of {', '.join(marks)}.",
            "Give the --out folder of a job or a scenario.",
        )
    summary, record = folder / "summary.json", folder / "run.json"
    return Run(
        folder,
        read_document(record, _Scenario, "a scenario's record").mode if record.exists() else None,
        read_document(summary, Summary, "a run's summary") if summary.exists() else Summary(),
        _read_lines(folder / "ledger.jsonl", Landing),
        _read_lines(folder / "timeline.jsonl", Event),
        _read_lines(folder / "incidents.jsonl", Incident),
        _read_lines(folder / "metrics.jsonl", Score),
        _read_lines(folder / "losses.jsonl", Score),
    )


def _read_lines(path: Path, kind: type[T]) -> list[T]:
    if not path.exists():
        return []
    decode, lines = msgspec.json.Decoder(kind).decode, []
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(file, 1):
            try:
                lines += [decode(line)] if line.strip() else []
            except (msgspec.DecodeError, RecursionError) as error:
                if line.endswith("\n"):  # Otherwise it is still being written.
                    raise FedqError(
                        f"{path}, line {number}, is damaged: {error}.",
                        "Use the file exactly as fedq wrote it.",
                    ) from None
    return lines
