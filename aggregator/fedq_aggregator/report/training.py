"""The parts of a report on training: loss, staleness, and what each site gave and spent."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from fedq_aggregator.report.lanes import Lane
from fedq_aggregator.report.markup import Markup, card, legend, section, short, table, tag
from fedq_aggregator.report.plot import HALF, Axis, Plot, spoken
from fedq_aggregator.report.records import Run

_HEIGHT, _BINS = 180, 24
_MOST_DOTS = 40
_LARGEST_LOSS = 1e100


@dataclass
class _Part:
    updates: int = 0
    weight: float = 0.0
    staleness: float = 0.0


def cards(run: Run) -> Iterator[Markup]:
    updates = sum(len(landing.sites) for landing in run.ledger)
    expired = sum(event.event == "expired" for event in run.events)
    yield card("Sites", f"{len(run.sites):,}", f"{sum(run.summary.samples.values()):,} samples")
    yield card("Groups landed", f"{len(run.ledger):,}", f"{updates:,} updates, {expired:,} expired")
    yield card("Time", spoken(run.duration_s), "in the scenario" if run.mode else "")
    for score in run.losses[-1:] or run.evaluations[-1:]:
        if score.loss is not None:
            yield card("Loss", f"{score.loss:.4g}", "all data" if run.losses else "held-out rows")
    for score in run.evaluations[-1:]:
        for name, value in ("AUC", score.auc), ("Accuracy", score.accuracy):
            if value is not None:
                yield card(name, f"{value:.3f}", "held-out rows")
    if spent := [each for each in (run.summary.epsilon or {}).values() if each is not None]:
        budget, delta = (run.summary.setting("privacy", key) for key in ("epsilon", "delta"))
        yield card("Most privacy spent", f"ε = {max(spent):.2f}", f"of {budget}, at δ = {delta}")
    elif run.summary.setting("privacy", "dp") is False:
        yield card("Privacy", "Masks only", "no differential privacy")


def loss(run: Run) -> Markup:
    series = {
        ("first", "All sites' data"): [(s.time_s, s.loss) for s in run.losses],
        ("second", "The worst site's"): [(s.time_s, s.worst_site_loss) for s in run.losses],
        ("third", "Held-out rows"): [(s.time_s, s.loss) for s in run.evaluations],
    }
    known = {key: [p for p in points if p[1] is not None] for key, points in series.items()}
    curves = {
        key: np.array(points, float).clip(-_LARGEST_LOSS, _LARGEST_LOSS).T
        for key, points in known.items()
        if points
    }
    if not curves:
        how = "For a built-in model, set evaluation.holdout in the job to measure it securely."
        return section("Loss", f"None was measured. {how}")
    values = np.concatenate([curve[1] for curve in curves.values()])
    room = float(np.ptp(values)) / 15
    heights = Axis.spanning("Loss", values.min() - room, values.max() + room)
    plot = Plot(Axis.of_time(run.duration_s, since_s=run.began_s or 0), heights, HALF, _HEIGHT)
    for (kind, _), curve in curves.items():
        plot.line(f"line.{kind}", *curve)
        if curve.shape[1] <= _MOST_DOTS:
            places = zip(plot.x(curve[0]), plot.y(curve[1]), strict=True)
            plot.path(f"dots.{kind}", [f"M{short(x)} {short(y)}h0" for x, y in places])
    note = "Of the shared model, as its versions landed."
    if run.evaluations and run.summary.epsilon:
        note = "Under differential privacy, the held-out loss is noisy."
    return section("Loss", note, legend(*curves), plot.svg("Loss over time"))


def staleness(run: Run) -> Markup:
    passes = np.array([each for landing in run.ledger for each in landing.staleness]).clip(0)
    # The last bar takes in the tail, which would otherwise squeeze the rest into the first.
    reach = max(float(np.quantile(passes, 0.99)), 1.0)
    counts, edges = np.histogram(passes.clip(max=reach), _BINS, (0, reach))
    plot = Plot(
        Axis.spanning("Passes over the federation", 0, reach),
        Axis.spanning("Updates", 0, counts.max() * 1.05, least_step=1),
        HALF,
        _HEIGHT,
    )
    bars = zip(plot.x(edges[:-1]), plot.x(edges[1:]), plot.y(counts), strict=True)
    bottom = short(plot.bottom)
    plot.path("bars", [f"M{a + 1:.1f} {bottom}V{y:.1f}H{b - 1:.1f}V{bottom}" for a, b, y in bars])
    figures = f"Median {np.median(passes):.2f}, most {passes.max():,.2f}"
    figures += f". The last bar has all from {edges[-2]:.1f} up" * bool(passes.max() > reach)
    note = "How far the model had moved on when an update landed."
    return section("Staleness", note, tag("p.legend", figures), plot.svg("Updates by staleness"))


def sites(run: Run, lanes: Mapping[str, Lane]) -> Markup:
    summary, parts = run.summary, defaultdict(_Part, {name: _Part() for name in run.sites})
    for landing in run.ledger:
        for name, weight, passes in zip(
            landing.sites, landing.weights, landing.staleness, strict=True
        ):
            parts[name].updates += 1
            parts[name].weight += weight
            parts[name].staleness += passes
    weights = _shares({name: part.weight for name, part in parts.items()})
    samples = _shares({name: summary.samples.get(name, 0) for name in parts})
    widest = max([*weights.values(), *samples.values()], default=0) or 1
    budget = summary.setting("privacy", "epsilon")

    def row(name: str) -> Iterator[str]:
        part = parts[name]
        yield name + (f" ({summary.left[name]})" if name in summary.left else "")
        yield f"{summary.samples[name]:,}" if name in summary.samples else "–"
        yield f"{lanes[name].online_share(run.duration_s):.0%}"
        yield f"{part.updates:,}"
        yield f"{part.staleness / part.updates:.2f}" if part.updates else "–"
        share = f"{weights[name]:.{1 if widest > 0.02 else 3}%}"
        yield _bar(share, weights[name] / widest, samples[name] / widest)
        if summary.epsilon:
            spent = summary.epsilon.get(name)
            known = spent is not None and isinstance(budget, float | int) and budget > 0
            yield _bar(f"{spent:.2f}", (spent or 0) / budget) if known else "–"

    header = ["Site", "Samples", "Online", "Updates", "Mean staleness", "Share of the weight"]
    note = "The tick on each bar is the site's share of the samples."
    if summary.epsilon:
        header.append("ε spent")
        note += " A full ε bar is the job's whole budget."
    elif summary.setting("privacy", "dp") is False:
        note += " Between a slow site's updates the federation's memory stands in, uncounted here."
    return section("Sites", note, table(header, (list(row(name)) for name in run.sites)))


def _shares(amounts: dict[str, float]) -> dict[str, float]:
    total = sum(amounts.values()) or 1
    return {name: amount / total for name, amount in amounts.items()}


def _bar(label: str, length: float, tick: float | None = None) -> Markup:
    style = f"--b:{min(length, 1):.1%}" + ("" if tick is None else f";--t:{tick:.1%}")
    return tag("b.bar" if tick is None else "b.bar.tick", label, style=style)
