"""The parts of a report on a GWAS: Manhattan and QQ plots, top hits, and what was withheld."""

import math
from collections.abc import Iterator, Mapping
from decimal import Decimal, InvalidOperation

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betaincinv

from fedq.gwas.significance import GENOME_WIDE
from fedq_aggregator.report.markup import Markup, card, join, section, table, tag
from fedq_aggregator.report.plot import HALF, WIDE, Axis, Floats, Plot, spoken
from fedq_aggregator.report.records import Run
from fedq_aggregator.report.variants import LOCUS_BASES, Variants, read_variants

# Scores above this are drawn on a logarithmic scale, or one p of 1e-700 would flatten the rest.
_KNEE, _ABOVE_KNEE = 20.0, 10.0
_LABELLED_HITS, _LABEL_ROOM = 8, 80
_CHROMOSOMES = {23: "X", 24: "Y", 25: "MT"}
_REASONS = {
    "too_few_sites": "Held by too few sites to hide each one",
    "strand_unclear": "A/T or C/G, with an unclear strand",
    "frequency_contradicts_strand": "Frequencies contradict the strand",
    "released_with_other_sites": "Released before, with other sites",
}
_HIT_COLUMNS = {
    "beta": "β",
    "standard_error": "SE",
    "effect_allele_frequency": "Frequency",
    "p_value": "p",
    "het_i2": "I², %",
    "n": "N",
    "n_sites": "Sites",
}


class _Scores:
    """The axis of −log10 p."""

    def __init__(self, title: str, most: float) -> None:
        self._most = most
        self._bent = most > _KNEE + _ABOVE_KNEE
        self.axis = Axis.spanning(title, 0, max(most, GENOME_WIDE) * 1.1, least_step=1)
        if self._bent:
            marked = 0, 5, 10, 15, _KNEE, round(math.sqrt(_KNEE * most)), round(most)
            ticks = [(float(self.place(each)), f"{each:,.6g}") for each in marked]
            self.axis = Axis(
                f"{title} (log scale above {_KNEE:g})", 0, _KNEE + _ABOVE_KNEE + 2, ticks
            )

    def place(self, scores: ArrayLike) -> Floats:
        values = np.asarray(scores, np.float32)
        if not self._bent:
            return values
        slope = _ABOVE_KNEE / math.log(self._most / _KNEE)
        placed: Floats = np.minimum(values, _KNEE) + slope * np.log(np.maximum(values / _KNEE, 1))
        return placed


def findings(run: Run) -> Markup:
    if not (run.folder / "results.tsv").exists():
        return section("No results", "A GWAS has results only once every sum is in.")
    variants = read_variants(run.folder / "results.tsv")
    ranked = np.sort(variants.scores[~np.isnan(variants.scores)])[::-1]
    cards = tag("div.cards", *_cards(run, variants.count, ranked))
    if run.summary.variants not in (None, variants.count):
        changed = f"results.tsv has changed: the job wrote {run.summary.variants:,} variants."
        cards = join(tag("p.warnings", changed), cards)
    if not len(ranked):
        return join(cards, section("No results", "No variant has a p-value."), _withheld(run))
    pair = tag("div.pair", _qq(ranked), _withheld(run))
    return join(cards, _manhattan(variants, float(ranked[0])), pair, _hits(variants))


def _cards(run: Run, count: int, ranked: Floats) -> Iterator[Markup]:
    summary = run.summary
    people = f"{sum(summary.people.values()):,} people" if summary.people else ""
    yield card("Sites", f"{len(summary.sites or run.sites):,}", people)
    yield card("Variants", f"{count:,}", f"{sum(summary.withheld.values()):,} withheld")
    yield card("Significant", f"{np.count_nonzero(ranked > GENOME_WIDE):,}", "at p < 5×10⁻⁸")
    if summary.inflation is not None:
        yield card("Inflation", f"λ = {summary.inflation:.3f}", "1 is none")
    yield card("Time", spoken(run.duration_s), "in the scenario" if run.mode else "")


def _manhattan(variants: Variants, most: float) -> Markup:
    drawn = ~np.isnan(variants.scores) & (variants.chromosomes > 0)
    present = np.flatnonzero(np.bincount(variants.chromosomes[drawn])).tolist()
    if not present:
        return section("Manhattan plot", "The variants have no positions to draw them at.")
    rows = {number: np.flatnonzero(drawn & (variants.chromosomes == number)) for number in present}
    starts, along = _lay_out({n: variants.positions[at] for n, at in rows.items()})
    scores = _Scores("−log₁₀ p", most)
    plot = Plot(along, scores.axis, WIDE, 250)
    plot.line("threshold", [along.low, along.high], [GENOME_WIDE] * 2)
    for order, (number, at) in enumerate(rows.items()):
        xs, ys = variants.positions[at] + starts[number], scores.place(variants.scores[at])
        strong = variants.scores[at] > GENOME_WIDE
        plot.dots("even" if order % 2 else "odd", xs[~strong], ys[~strong])
        plot.dots("hit", xs[strong], ys[strong])
    labelled: list[float] = []
    for row, cells in list(variants.hits.items())[:_LABELLED_HITS]:
        if drawn[row] and variants.scores[row] > GENOME_WIDE:
            x = float(plot.x(variants.positions[row] + starts[variants.chromosomes[row]]))
            x = min(max(x, plot.left + _LABEL_ROOM / 2), plot.right - _LABEL_ROOM / 2)
            if all(abs(x - other) > _LABEL_ROOM for other in labelled):
                y = plot.y(scores.place(variants.scores[row])) - 8
                plot.text("middle.name", _name(cells)[:16], x, y)
                labelled.append(x)
    note = "The dashed line is genome-wide significance, p = 5×10⁻⁸."
    if left_out := variants.count - np.count_nonzero(drawn):
        note += f" Not drawn: {left_out:,} without a position or a p-value."
    return section("Manhattan plot", note, plot.svg("Each variant's p-value along the genome"))


def _lay_out(positions: Mapping[int, np.ndarray]) -> tuple[dict[int, float], Axis]:
    """What to add to each chromosome's positions to set them end to end."""
    spans = {number: (float(at.min()), float(at.max())) for number, at in positions.items()}
    gap = max(sum(last - first for first, last in spans.values()) / 160, 1)
    ticks: list[tuple[float, str]] = []
    starts, end = {}, gap
    for number, (first, last) in spans.items():
        starts[number] = end - first
        middle = end + (last - first) / 2
        if not ticks or middle - ticks[-1][0] > 3 * gap:
            ticks.append((middle, _CHROMOSOMES.get(number, str(number))))
        end += last - first + gap
    return starts, Axis("Chromosome", 0, end, ticks)


def _qq(ranked: Floats) -> Markup:
    count = len(ranked)
    ranks = np.unique(np.geomspace(1, count, 1500).round().astype(int))
    expected = -np.log10((ranks - 0.5) / count)
    scores = _Scores("Observed −log₁₀ p", float(ranked[0]))
    plot = Plot(Axis.spanning("Expected −log₁₀ p", 0, expected[0] * 1.04), scores.axis, HALF, 250)
    few = np.unique(np.geomspace(1, count, 60).round())
    low, high = (-np.log10(betaincinv(few, count + 1 - few, tail)) for tail in (0.975, 0.025))
    along = -np.log10((few - 0.5) / count)
    plot.line("band", np.append(along, along[::-1]), np.append(low, high[::-1]))
    plot.line("threshold", [0, expected[0]], [0, expected[0]])
    plot.dots("odd", expected, scores.place(ranked[ranks - 1]), pitch=1)
    note = "The band holds 95% of what chance alone would give."
    return section("QQ plot", note, plot.svg("Observed against expected p-values"))


def _withheld(run: Run) -> Markup:
    summary = run.summary
    counts = dict.fromkeys(_REASONS, 0) | summary.withheld
    rows = [(_REASONS.get(why, why), count) for why, count in counts.items()]
    rows += [(f"Only the column {name}", n) for name, n in summary.withheld_columns.items()]
    note = "Variants that passed the sites' own filters, but were not released."
    return section("Withheld", note, table(["Why", "Variants"], ((w, f"{n:,}") for w, n in rows)))


def _hits(variants: Variants) -> Markup:
    hits = list(variants.hits.values())
    columns = [name for name in _HIT_COLUMNS if any(name in cells for cells in hits)]

    def row(cells: Mapping[str, str]) -> list[str]:
        alleles = f"{cells.get('effect_allele', ''):.12} / {cells.get('other_allele', ''):.12}"
        return [_name(cells), _place(cells), alleles, *(_figure(cells[c], c) for c in columns)]

    header = ["Variant", "Position", "Effect / other", *map(_HIT_COLUMNS.__getitem__, columns)]
    note = f"The strongest variant within each {LOCUS_BASES // 1000} kb, significant or not."
    return section("Top hits", note, table(header, map(row, hits)))


def _name(cells: Mapping[str, str]) -> str:
    return _place(cells) if cells.get("rsid", "NA") == "NA" else cells["rsid"][:60]


def _place(cells: Mapping[str, str]) -> str:
    chromosome, position = cells["chromosome"], cells["base_pair_location"]
    if not (chromosome.isdecimal() and position.isdecimal()):
        return "–"
    return f"{_CHROMOSOMES.get(int(chromosome), chromosome)}:{position}"


def _figure(text: str, column: str) -> str:
    """A Decimal holds p-values that are too small for a float."""
    try:
        value = Decimal(text)
    except InvalidOperation:
        return text
    if column == "p_value":
        return f"{value:.1e}"
    return f"{float(value):{',.0f' if column in ('n', 'n_sites', 'het_i2') else '#.3g'}}"
