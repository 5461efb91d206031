"""A scenario's events and outages, each applied as it falls due."""

import heapq
from collections.abc import Callable, Iterator
from typing import NamedTuple

from fedq_scenarios.scenario import Scenario, SiteSpec
from fedq_scenarios.schedule.windows import windows
from fedq_scenarios.simulator.clock import Clock


class Step(NamedTuple):
    at_s: float
    do: str  # An event's `do`, "link_up" or "link_down".
    who: str
    when: str = "now"


class Agenda:
    def __init__(self, scenario: Scenario, clock: Clock, apply: Callable[[Step], None]) -> None:
        # By site: the steps that are due, but wait for it to be part-way through an upload.
        self.held: dict[str, list[Step]] = {}
        self._steps, self._clock, self._apply = steps(scenario), clock, apply

    def begin(self) -> None:
        """One step is on the clock at a time, as there may be millions."""
        if step := next(self._steps, None):
            self._clock.at(step.at_s, self._on_due, step)

    def on_uploading(self, site: str) -> None:
        for step in self.held.pop(site, ()):
            self._apply(step)

    def _on_due(self, step: Step) -> None:
        if step.when == "uploading":
            self.held.setdefault(step.who, []).append(step)
        else:
            self._apply(step)
        self.begin()


def steps(scenario: Scenario) -> Iterator[Step]:
    """In order of time. Every link starts down."""
    links = (_link_steps(scenario, site) for site in scenario.each_site)
    return heapq.merge(*links, _events(scenario), key=lambda step: step.at_s)


def late_joiners(scenario: Scenario) -> set[str]:
    """Sites that are on the roster, but do not run until their `join` event."""
    first: dict[str, str] = {}
    for event in _events(scenario):
        if event.do in ("join", "leave"):
            first.setdefault(event.who, event.do)
    return {name for name, do in first.items() if do == "join"}


def _events(scenario: Scenario) -> list[Step]:
    events = (Step(event.at_s, event.do, event.who, event.when) for event in scenario.events)
    return sorted(events, key=lambda step: step.at_s)


def _link_steps(scenario: Scenario, site: SiteSpec) -> Iterator[Step]:
    for start, stop in windows(scenario, site):
        yield Step(start, "link_up", site.name)
        if stop < scenario.duration_s:
            yield Step(stop, "link_down", site.name)
