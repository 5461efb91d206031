"""When a site's link is up."""

import math
import random
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path

from fedq_scenarios.scenario import RandomOutages, Scenario, SiteSpec
from fedq_scenarios.schedule.traces import read_trace

Window = tuple[float, float]


def windows(scenario: Scenario, site: SiteSpec) -> Iterator[Window]:
    spans: Iterator[Window] = iter([(0.0, math.inf)])
    if site.link:
        spans = _random_windows(site.link, scenario.chance("link", site.name))
    for given in site.online, read_trace(Path(site.trace)) if site.trace else None:
        if given is not None:
            spans = _overlap(spans, _repeated(given, site.period_s), scenario.duration_s)
    return _joined(spans, scenario.duration_s)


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
