"""When each link is up and each event falls, the same for simulated and live runs."""

import heapq
import math
import random
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path
from typing import NamedTuple

from fedq_scenarios.scenario import RandomOutages, Scenario, SiteSpec
from fedq_scenarios.traces import read_trace

Window = tuple[float, float]


class Step(NamedTuple):
    at_s: float
    do: str  # An event's `do`, "link_up" or "link_down".
    who: str
    when: str = "now"


def seeded(scenario: Scenario, *purpose: object) -> random.Random:
    """A stream of its own for each purpose, so that one change leaves the others alone."""
    return random.Random(repr((scenario.seed, *purpose)))


def steps(scenario: Scenario) -> Iterator[Step]:
    """In order of time. Every link starts down."""
    events = sorted(
        (Step(event.at_s, event.do, event.who, event.when) for event in scenario.events),
        key=lambda step: step.at_s,
    )
    links = (_link_steps(scenario, site) for site in scenario.each_site)
    return heapq.merge(*links, events, key=lambda step: step.at_s)


def late_joiners(scenario: Scenario) -> set[str]:
    """Sites that are on the roster, but do not run until their `join` event."""
    first: dict[str, str] = {}
    for event in sorted(scenario.events, key=lambda event: event.at_s):
        if event.do in ("join", "leave"):
            first.setdefault(event.who, event.do)
    return {name for name, do in first.items() if do == "join"}


def windows(scenario: Scenario, site: SiteSpec) -> Iterator[Window]:
    """When a site's link is up."""
    spans: Iterator[Window] = iter([(0.0, math.inf)])
    if site.link:
        spans = _random_windows(site.link, seeded(scenario, "link", site.name))
    for given in site.online, read_trace(Path(site.trace)) if site.trace else None:
        if given is not None:
            spans = _overlap(spans, _repeated(given, site.period_s), scenario.duration_s)
    return _joined(spans, scenario.duration_s)


def _link_steps(scenario: Scenario, site: SiteSpec) -> Iterator[Step]:
    for start, stop in windows(scenario, site):
        yield Step(start, "link_up", site.name)
        if stop < scenario.duration_s:
            yield Step(stop, "link_down", site.name)


def _random_windows(link: RandomOutages, chance: random.Random) -> Iterator[Window]:
    starts_up = chance.random() < link.up_s / (link.up_s + link.down_s)
    start = 0.0 if starts_up else chance.expovariate(1 / link.down_s)
    while True:
        stop = start + chance.expovariate(1 / link.up_s)
        yield start, stop
        start = stop + chance.expovariate(1 / link.down_s)


def _repeated(given: Iterable[Window], period_s: float | None) -> Iterator[Window]:
    once = [(a, min(b, period_s or b)) for a, b in sorted(given) if a < (period_s or math.inf)]
    for shift in count(0, period_s) if period_s and once else [0.0]:
        yield from ((start + shift, stop + shift) for start, stop in once)


def _overlap(left: Iterator[Window], right: Iterator[Window], until_s: float) -> Iterator[Window]:
    a, b = next(left, None), next(right, None)
    while a and b and max(a[0], b[0]) < until_s:
        if max(a[0], b[0]) < min(a[1], b[1]):
            yield max(a[0], b[0]), min(a[1], b[1])
        a, b = (next(left, None), b) if a[1] < b[1] else (a, next(right, None))


def _joined(spans: Iterator[Window], until_s: float) -> Iterator[Window]:
    """Windows that touch are one window."""
    current = None
    for start, stop in spans:
        if start >= until_s:
            break
        if current and start <= current[1]:
            current = current[0], max(current[1], stop)
            continue
        if current:
            yield current
        current = start, stop
    if current:
        yield current
