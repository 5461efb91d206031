"""What each party was doing, and when."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from fedq_aggregator.report.plot import Floats
from fedq_aggregator.report.records import Run

Span = tuple[float, float]
AGGREGATOR, BROKER = "aggregator", "broker"

# A party is cut off while any cause holds. By what happened: its cause, and whether it holds.
_SWITCHES = {
    "offline": ("unheard", True),
    "online": ("unheard", False),
    "link_down": ("link", True),
    "link_up": ("link", False),
    "disconnect": ("cut", True),
    "connect": ("cut", False),
}
_ENDINGS = {"spent": "spent", "left": "left", "failed": "fault"}
_FAULTS = ("kill", "crash", "restart", "wipe", "damage", "restore")


@dataclass
class Lane:
    offline: list[Span] = field(default_factory=list)
    training: list[Span] = field(default_factory=list)
    # From its offer until its group landed.
    waiting: list[Span] = field(default_factory=list)
    # Times, by kind: "landed", "expired", "fault", "spent" or "left".
    moments: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    def online_share(self, duration_s: float) -> float:
        return 1 - float(coverage(merged(self.offline), np.array([0, duration_s]))[0])


def lanes_of(run: Run) -> dict[str, Lane]:
    """A lane for each site, and for the aggregator and the broker if anything befell them."""
    lanes = defaultdict(Lane, {name: Lane() for name in run.sites})
    for landing in run.ledger:
        for name, span in zip(landing.sites, landing.trained_s, strict=True):
            lanes[name].training.append(span)
            lanes[name].waiting.append((span[1], landing.time_s))
            lanes[name].moments["landed"].append(landing.time_s)
    for party, kind, time_s in _moments(run):
        if time_s <= run.duration_s:
            lanes[party].moments[kind].append(time_s)
    for party, span in _outages(run):
        lanes[party].offline.append(span)
    return lanes


def _moments(run: Run) -> Iterator[tuple[str, str, float]]:
    for event in run.events:
        if event.event == "expired":
            yield from ((name, "expired", event.time_s) for name in event.sites)
        elif event.event in _ENDINGS:
            yield event.site, _ENDINGS[event.event], event.time_s
    down: set[str] = set()
    for incident in run.incidents:
        # The restart of a party that was killed is no second fault.
        if incident.do in _FAULTS and not (incident.do == "restart" and incident.who in down):
            yield incident.who, "fault", incident.time_s
        if incident.do in ("kill", "restart"):
            (down.add if incident.do == "kill" else down.discard)(incident.who)
    if not run.mode:
        starts_s = [event.time_s for event in run.events if event.event == "started"]
        yield from ((AGGREGATOR, "fault", time_s) for time_s in starts_s[1:])


def _outages(run: Run) -> Iterator[tuple[str, Span]]:
    """A scenario knows of outages at once. The aggregator notices only the longer ones."""
    causes = defaultdict(set, {name: {"unheard"} for name in run.sites if run.events})
    since_s = dict.fromkeys(causes, 0.0)
    for time_s, party, cause, holds in sorted(_switches(run), key=lambda switch: switch[0]):
        (causes[party].add if holds else causes[party].discard)(cause)
        if causes[party]:
            since_s.setdefault(party, time_s)
        elif party in since_s:
            yield party, (since_s.pop(party), time_s)
    yield from ((party, (at_s, max(at_s, run.duration_s))) for party, at_s in since_s.items())


def _switches(run: Run) -> Iterator[tuple[float, str, str, bool]]:
    for each in run.incidents:
        if each.do in _SWITCHES:
            yield each.time_s, each.who, *_SWITCHES[each.do]
        elif each.do in ("kill", "crash"):
            yield each.time_s, each.who, "unheard", True
        elif each.who == BROKER:
            yield each.time_s, BROKER, "unheard", False
    for event in run.events:
        if event.event in _SWITCHES:
            yield event.time_s, event.site, *_SWITCHES[event.event]
        elif event.event == "started":
            yield event.time_s, AGGREGATOR, "unheard", False


def merged(spans: Iterable[Span]) -> Floats:
    """As rows of (start, stop) that do not overlap."""
    rows = np.array(sorted(spans), float).reshape(-1, 2)
    reach = np.maximum.accumulate(rows[:, 1])
    first = np.append(True, rows[1:, 0] > reach[:-1])[: len(rows)]
    return np.column_stack([rows[first, 0], reach[np.roll(first, -1)]])


def coverage(spans: Floats, edges: Floats) -> Floats:
    """How much of each stretch between `edges` the merged `spans` take up."""
    if not len(spans):
        return np.zeros(len(edges) - 1)
    so_far = np.append(0, np.cumsum(spans[:, 1] - spans[:, 0])).repeat(2)[1:-1]
    covered: Floats = np.diff(np.interp(edges, spans.ravel(), so_far)) / np.diff(edges)
    return covered
