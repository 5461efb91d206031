"""The timeline: a lane for each site, with its link, its training and its groups."""

from collections.abc import Mapping
from itertools import groupby

import numpy as np

from fedq_aggregator.report.lanes import Lane, Span, coverage, merged
from fedq_aggregator.report.markup import Markup, legend, section, short, tag
from fedq_aggregator.report.plot import WIDE, Axis, Floats, Plot, spoken
from fedq_aggregator.report.records import Run

MOST_LANES = 30
# With more groups than this, their members are no longer joined by a line.
MOST_JOINED_GROUPS = 150
# A lane with more spans than this is shaded by how much of each cell they cover.
_CELLS, _SHADES = 160, 4
_LANE, _NAME_LETTERS = 28, 22
_SHAPES = {
    "landed": "h0",
    "expired": "m-3 0a3 3 0 1 0 6 0a3 3 0 1 0-6 0",
    "spent": "m0-8v16",
    "left": "m-3-5l6 5-6 5z",
    "fault": "m-4-4l8 8m0-8l-8 8",
}
_MEANINGS = {
    "online": "Online",
    "offline": "Offline",
    "training": "Training",
    "waiting": "Waiting for its group",
    "landed": "Group landed",
    "expired": "Group expired",
    "spent": "Budget spent",
    "left": "Left",
    "fault": "Crash or failure",
}


def timeline(run: Run, lanes: Mapping[str, Lane]) -> Markup:
    shown = {name: lanes[name] for name in [*sorted(lanes.keys() - run.sites), *_pick(run, lanes)]}
    used = {"online", "offline", *(kind for lane in shown.values() for kind in lane.moments)}
    used |= {"training", "waiting"} if run.ledger else set()
    left = 24 + 7 * min(max([6, *map(len, shown)]), _NAME_LETTERS)
    note = "When each site could be reached."
    if run.ledger:
        note = (
            "Training began at the dashed line. Only updates that landed are drawn. "
            "A group lands when its last masked update is in."
        )
    parts = [legend(*((kind, label) for kind, label in _MEANINGS.items() if kind in used))]
    if len(run.sites) > MOST_LANES:
        parts.append(_overview(run, lanes, left))
        note += (
            f" First all {len(run.sites):,} sites are counted; then {MOST_LANES} are drawn, "
            "evenly picked from the one with most updates to the one with fewest."
        )
    return section("Timeline", note, *parts, _lanes(run, shown, left))


def _pick(run: Run, lanes: Mapping[str, Lane]) -> list[str]:
    if len(run.sites) <= MOST_LANES:
        return run.sites
    ranked = sorted(run.sites, key=lambda name: -len(lanes[name].training))
    return [ranked[round(at)] for at in np.linspace(0, len(ranked) - 1, MOST_LANES)]


def _overview(run: Run, lanes: Mapping[str, Lane], left: int) -> Markup:
    sites, edges = len(run.sites), np.linspace(0, run.duration_s, 301)
    counts = Axis.spanning("Sites", 0, sites)
    plot = Plot(Axis.of_time(run.duration_s), counts, WIDE, 130, left)
    for kind in ("offline", "training", "waiting") if run.ledger else ("offline",):
        total = sum(coverage(merged(getattr(lanes[name], kind)), edges) for name in run.sites)
        plot.line(f"line.{kind}", (edges[1:] + edges[:-1]) / 2, total)
    return plot.svg("How many sites were offline, training and waiting")


def _lanes(run: Run, lanes: Mapping[str, Lane], left: int) -> Markup:
    height = _LANE * max(len(lanes), 1) + 4
    plot = Plot(Axis.of_time(run.duration_s), Axis("", 0, 1), WIDE, height, left)
    middles = {name: plot.top + _LANE * row + _LANE // 2 for row, name in enumerate(lanes)}
    for name, y in middles.items():
        cut = name if len(name) <= _NAME_LETTERS else f"{name[:10]}…{name[-10:]}"
        plot.text("end.name", cut, left - 8, y + 4, hint=name)
        _spans(plot, "online", [(0, run.duration_s)], y)
        for kind in "offline", "waiting", "training":
            _spans(plot, kind, getattr(lanes[name], kind), y)
    if run.began_s is not None:
        plot.line("threshold", [run.began_s] * 2, [0, 1])
    joined = len(run.ledger) <= MOST_JOINED_GROUPS and len(run.sites) <= MOST_LANES
    if joined:
        _groups(plot, run, middles)
    for name, y in middles.items():
        for kind, times_s in lanes[name].moments.items():
            if not (joined and kind == "landed"):
                _moments(plot, kind, plot.x(times_s), y)
    return plot.svg("Each site's link, training and groups over time")


def _spans(plot: Plot, kind: str, spans: list[Span], y: int) -> None:
    pixels = plot.x(merged(spans))
    if len(pixels) <= _CELLS:
        return plot.path(f"span.{kind}", [f"M{short(a)} {y}H{short(b)}" for a, b in pixels])
    edges = np.linspace(plot.left, plot.right, _CELLS + 1)
    shades = np.ceil(coverage(pixels, edges).round(6) * _SHADES).astype(int)
    strokes: dict[int, list[str]] = {shade: [] for shade in range(_SHADES + 1)}
    for shade, run in groupby(range(_CELLS), shades.__getitem__):
        cells = list(run)
        strokes[shade].append(f"M{edges[cells[0]]:.0f} {y}H{edges[cells[-1] + 1]:.0f}")
    for shade in range(1, _SHADES + 1):
        plot.path(f"span.{kind}", strokes[shade], opacity=str(shade / _SHADES))
    return None


def _moments(plot: Plot, kind: str, xs: Floats, y: int) -> None:
    if kind == "landed" and len(xs) > _CELLS // 3:  # Dots would hide the lane, so these go below.
        ticks = [f"M{x:.0f} {y + 7}v4" for x in np.unique((xs / 3).round() * 3)]
        return plot.path("ticks", ticks)
    pitch = 1 if len(xs) <= 50 else 12
    places = np.unique((xs / pitch).round() * pitch)
    return plot.path(f"mark.{kind}", [f"M{x:.0f} {y}{_SHAPES[kind]}" for x in places])


def _groups(plot: Plot, run: Run, middles: Mapping[str, int]) -> None:
    for landing in run.ledger:
        x, ys = short(float(plot.x(landing.time_s))), [middles[name] for name in landing.sites]
        hint = f"Version {landing.version}, at {spoken(landing.time_s)}: {', '.join(landing.sites)}"
        line = tag("path", d=f"M{x} {min(ys)}V{max(ys)}")
        dots = tag("path.mark.landed", d="".join(f"M{x} {y}h0" for y in ys))
        plot.marks.append(tag("g.group", tag("title", hint), line, dots))
