"""A scenario file: a job, its sites and their links, what befalls them, and what to expect."""

import json
import random
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import tomli_w
from msgspec import Meta
from msgspec.structs import replace

from fedq.errors import FedqError
from fedq.job import Job, parse_job
from fedq.protocol.identity import MAX_ROSTER_SITES, check_site_name
from fedq.settings import Count, Fraction, NonNegative, Positive, Settings, convert, read_toml
from fedq.tasks.settings import MAX_LEVELS, ClassTask, MlpTask, SoftmaxTask

LIBRARY = Path(__file__).with_name("library")
AGGREGATOR, BROKER = "aggregator", "broker"
MAX_OUTAGES = 2_000_000

Action = Literal[
    "kill",
    "restart",
    "disconnect",
    "connect",
    "join",
    "leave",
    "wipe",
    "backup",
    "restore",
    "damage",
]
_ACTIONS_ON = {
    AGGREGATOR: ("kill", "restart", "disconnect", "connect"),
    BROKER: ("kill", "restart", "wipe"),
}
Seconds = Annotated[float, Meta(ge=0, le=1e9)]


class RandomOutages(Settings, frozen=True):
    """The means of exponentially distributed spells."""

    up_s: Positive
    down_s: Positive


class SiteSpec(Settings, frozen=True):
    name: str
    # Above one, that many like sites: name-1, name-2, and so on.
    count: Annotated[int, Meta(ge=1, le=MAX_ROSTER_SITES)] = 1
    data: str | None = None
    rows: Annotated[int, Meta(ge=1, le=10**7)] = 200  # Of generated data.
    train_s: Seconds = 60.0
    latency_s: Seconds = 0.02
    bytes_per_s: Annotated[float, Meta(ge=100, le=1e12)] = 1.25e7
    # The link is up when all of `link`, `online` and `trace` say so.
    link: RandomOutages | None = None
    online: tuple[tuple[Seconds, Seconds], ...] | None = None
    trace: str | None = None
    # `online` and `trace` begin again after this long.
    period_s: Positive | None = None

    def __post_init__(self) -> None:
        check_site_name(self.name)
        for start, stop in self.online or ():
            if not start < stop <= (self.period_s or stop):
                raise FedqError(
                    f"{self.name} is online from {start:g} s to {stop:g} s.",
                    "A window must end after it starts, and within period_s.",
                )
        if self.period_s and self.online is None and self.trace is None:
            raise FedqError(f"{self.name} has a period_s, but no `online` or `trace` to repeat.")


class EventSpec(Settings, frozen=True):
    at_s: Seconds
    do: Action
    who: str
    # "uploading" holds it back until the site is next part-way through an upload.
    when: Literal["now", "uploading"] = "now"


class Faults(Settings, frozen=True):
    """Chances for each message, or each durable write, from the start to `until_s`."""

    loss: Fraction = 0.0
    repeat: Fraction = 0.0
    reorder: Fraction = 0.0
    crash: Fraction = 0.0
    restart_s: Seconds = 30.0
    until_s: Seconds = 1e9


class Generated(Settings, frozen=True):
    # Columns of a table, parameters of a custom model, or variants of a GWAS.
    features: Annotated[int, Meta(ge=1, le=10**9)] = 10
    classes: Annotated[int, Meta(ge=2, le=MAX_LEVELS)] = 10
    # From 0, where the sites are alike, towards 1.
    skew: Fraction = 0.8


class Expect(Settings, frozen=True):
    finished: bool | None = None
    min_versions: Count | None = None
    min_updates_each: Count | None = None
    max_loss: NonNegative | None = None
    # The longest time without a landing, from the first to the last.
    max_gap_s: Positive | None = None
    # These three show that a fault really happened.
    min_staleness: Positive | None = None
    min_expired: Count | None = None
    min_crashes: Count | None = None


class Scenario(Settings, frozen=True):
    job: Job
    sites: tuple[SiteSpec, ...]
    description: str = ""
    duration_s: Annotated[float, Meta(gt=0, le=1e9)] = 86400.0
    seed: Annotated[int, Meta(ge=0)] = 0
    trainer: str | None = None
    generated: Generated = Generated()
    faults: Faults = Faults()
    events: tuple[EventSpec, ...] = ()
    expect: Expect = Expect()

    def __post_init__(self) -> None:
        if sum(site.count for site in self.sites) > MAX_ROSTER_SITES:
            raise FedqError(f"A scenario has at most {MAX_ROSTER_SITES} sites.")
        names = [site.name for site in self.each_site]
        if twice := [name for name, times in Counter(map(str.lower, names)).items() if times > 1]:
            raise FedqError(f"Two sites are named {twice[0]}.")
        self.job.require_sites(len(names))
        if self.trainer and self.job.kind != "custom":
            raise FedqError('`trainer` goes with kind = "custom" only.')
        if self.job.kind == "custom" and not self.trainer and any(s.data for s in self.sites):
            raise FedqError("Sites name their data, but there is no `trainer` to read it.")
        for event in self.events:
            _check_event(event, names)
        if sum(site.count * self._outages(site) for site in self.sites) > MAX_OUTAGES:
            raise FedqError(
                f"The links would change more than {MAX_OUTAGES:,} times.",
                "Shorten duration_s, or lengthen the spells.",
            )

    @property
    def each_site(self) -> list[SiteSpec]:
        return [
            replace(site, count=1, name=f"{site.name}-{number:0{len(str(site.count))}}")
            if site.count > 1
            else site
            for site in self.sites
            for number in range(1, site.count + 1)
        ]

    @property
    def inputs(self) -> list[Path]:
        """The user's own files that it reads."""
        named = [path for site in self.sites for path in (site.data, site.trace)]
        return [Path(path) for path in (*named, self.trainer) if path]

    def chance(self, *purpose: object) -> random.Random:
        """A stream of its own for each purpose, so that one change leaves the others alone."""
        return random.Random(repr((self.seed, *purpose)))

    def _outages(self, site: SiteSpec) -> float:
        spells = 1 / (site.link.up_s + site.link.down_s) if site.link else 0
        windows = len(site.online or "1") / site.period_s if site.period_s else 0
        return self.duration_s * (spells + windows)

    def to_toml(self) -> str:
        text = json.dumps(msgspec.to_builtins(self) | {"job": self.job.to_table()})
        # TOML has no null.
        given = json.loads(text, object_hook=lambda d: {k: d[k] for k in d if d[k] is not None})
        return tomli_w.dumps(given)


def _check_event(event: EventSpec, names: list[str]) -> None:
    if event.who not in (*names, *_ACTIONS_ON):
        raise FedqError(
            f"The event at {event.at_s:g} s befalls {event.who!r}, which is not in the scenario.",
            f"Name one of: {', '.join([*names[:20], *_ACTIONS_ON])}.",
        )
    if (actions := _ACTIONS_ON.get(event.who)) and (event.do not in actions or event.when != "now"):
        raise FedqError(
            f"The event at {event.at_s:g} s cannot befall the {event.who}.",
            f"It takes no `when`, and one of: {', '.join(actions)}.",
        )


def parse_scenario(table: Mapping[str, Any], folder: Path, source: str = "scenario") -> Scenario:
    """Its paths are taken to be relative to `folder`."""
    scenario = convert(table, Scenario, source)
    parse_job(table["job"], source)

    def resolved(path: str | None) -> str | None:
        return None if path is None else str((folder / path).resolve())

    sites = tuple(
        replace(s, data=resolved(s.data), trace=resolved(s.trace)) for s in scenario.sites
    )
    for site in sites:
        if site.data and not Path(site.data).exists():
            raise FedqError(f"{source}: the data of {site.name}, {site.data}, does not exist.")
    return replace(
        scenario, job=_with_labels(scenario), sites=sites, trainer=resolved(scenario.trainer)
    )


def _with_labels(scenario: Scenario) -> Job:
    """Generated classes are known, though the sites that are online at the start may lack some."""
    job, task = scenario.job, scenario.job.task
    many = isinstance(task, SoftmaxTask) or (isinstance(task, MlpTask) and not task.regression)
    if many and isinstance(task, ClassTask) and not any(s.data for s in scenario.sites):
        return replace(
            job, task=replace(task, labels=task.labels or tuple(range(scenario.generated.classes)))
        )
    return job


def library() -> dict[str, Path]:
    return {path.stem: path for path in sorted(LIBRARY.glob("*.toml"))}


def locate(name_or_path: str | Path) -> Path:
    path = library().get(str(name_or_path), Path(name_or_path))
    if not path.is_file():
        raise FedqError(
            f"{name_or_path} is neither a file nor a scenario in the library.",
            "`fedq scenario list` shows the library.",
        )
    return path


def read_scenario(name_or_path: str | Path) -> Scenario:
    path = locate(name_or_path)
    return parse_scenario(read_toml(path), path.parent, str(name_or_path))
