"""A site's half of a meta-analysis. `holders` decides which variants leave; this, which columns."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import polars as pl
import structlog
from blake3 import blake3
from numpy.typing import NDArray

from fedq.contract import Charge, Contribution, Learner, Profile, SiteContext, Statement
from fedq.errors import BrokenInvariantError, FedqError, Rejected
from fedq.gwas.census.holders import VOTES_BITS, Holder, Share
from fedq.gwas.census.lists import BY_NAME, VARIANTS, Census
from fedq.gwas.faults import in_words, write_dropped
from fedq.gwas.meta.screening import Statistics, screen
from fedq.gwas.meta.sums import FIXED, MAX_SAMPLES, RANDOM, SIZED, Allowed, Layout, Request, Span
from fedq.gwas.releases import CORRECTION, DATA, binding_note, encode_note, hash_files, pin
from fedq.gwas.settings import MetaTask, SharedSettings
from fedq.gwas.sumstats.reader import read_sumstats
from fedq.gwas.variants import Floats, Keys, Rows
from fedq.gwas.wire import array, decode

# Small enough that a block's working arrays stay in the processor's cache.
BLOCK_VARIANTS = 1 << 14

log = structlog.get_logger()
# Returns a table in the columns that `screen` takes, and hashes of what it came from.
Load = Callable[[], tuple[pl.DataFrame, dict[str, bytes]]]


@dataclass(frozen=True)
class _Listed:
    by_name: bool
    holder: Holder
    statistics: Statistics
    remarks: bytes
    sources: dict[str, bytes]


class MetaSite:
    """A `Participant`, over the table that `load` returns.

    `load` is called when the table is first needed, and must always return the same rows.
    Unless `keep`, the table makes way for each sum, and is loaded again for the next.
    Records of past releases are kept under `trait`.
    """

    plan: tuple[Charge, ...] = ()

    def __init__(
        self,
        context: SiteContext,
        settings: SharedSettings,
        trait: str,
        load: Load,
        keep: bool = True,
    ) -> None:
        self._context, self._settings, self._trait, self._load = context, settings, trait, load
        self._listed: _Listed | None = None
        self.profile = Profile(1)
        self._keep = keep

    def answer(self, name: str, payload: bytes) -> Contribution | Statement:
        if name == VARIANTS:
            listed = self.listed(payload == BY_NAME)
            return listed.holder.listing(listed.remarks)
        if name == FIXED or (name == RANDOM and self._settings.random_effects):
            return self._contribute(name, decode(payload, Request))
        raise Rejected("unknown_question")

    def _contribute(self, name: str, request: Request) -> Contribution:
        listed = self.listed(decode(request.census, Census).by_name)
        share, statistics = listed.holder.share(request.census), listed.statistics
        allowed = Allowed.of(share.tally, self._context.job.groups.min_size)
        layout = Layout(name, request.span, len(share.tally.holders), self._settings.random_effects)
        notes = pin(self._context, self._trait, DATA, listed.sources)
        factor = {"factor": statistics.correction.hex().encode()}
        notes |= pin(self._context, self._trait, CORRECTION, factor)
        terms = name.encode() + request.span.encode()
        size = share.tally.size
        if name == RANDOM:
            between = _checked(array(request.between, "<f8", size), allowed)
            notes |= self._pin_between(statistics, share, between)
            terms += blake3(request.between).digest()
            size = int(np.count_nonzero(between))
        # The words are filled in last, when the memory of all else can be free.
        words = np.zeros((layout.words, size), np.int64)
        contribution = listed.holder.contribution(share, words, terms, notes)
        del listed
        if not self._keep:
            self._listed = None
        if name == FIXED:
            _fill_fixed(words, statistics, share, allowed, layout, request.span)
        else:
            _fill_random(words, statistics, share, layout, between)
        return contribution

    def learner(self, preparation: bytes) -> Learner:
        raise Rejected("no_training")

    def listed(self, by_name: bool) -> _Listed:
        if self._listed is None or (by_name and not self._listed.by_name):
            self._listed = None  # Its memory is free before the table is read again.
            self._listed = self._prepare(by_name)
        return self._listed

    def _prepare(self, by_name: bool) -> _Listed:
        # A site with genotypes has listed its dropped variants already, and these are failed tests.
        name = "dropped.tsv" if isinstance(self._settings, MetaTask) else "dropped-tests.tsv"
        (table, sources), report = self._load(), self._context.folder / name
        screened = screen(table, self._settings, by_name)
        write_dropped(report, table.select("line", variant="name"), screened.faults)
        del table
        variants, statistics = screened.variants, screened.statistics
        log.debug("variants read", usable=len(variants), **screened.dropped)
        if not len(variants):
            raise FedqError(
                f"{self._context.data} has no usable variant ({in_words(screened.dropped)}).",
                f"{report} lists the rows. `fedq gwas check` shows how the data is read.",
            )
        marks = {SIZED: ~np.isnan(statistics.n)[variants.rows]}
        frequency = statistics.frequency[variants.rows]
        holder = Holder(self._context, self._trait, variants, frequency, marks)
        return _Listed(variants.by_name, holder, statistics, screened.remarks.encode(), sources)

    def _pin_between(
        self, statistics: Statistics, share: Share, between: Floats
    ) -> dict[str, bytes]:
        """Each further τ² would be two more equations for the holders' β and SE."""
        name, asked = f"gwas/between/{self._trait}", (between > 0)[share.slots]
        slots, error = share.slots[asked], statistics.error[share.rows[asked]]
        tags: Keys = share.tally.keys[slots] ^ error.view(np.uint64)
        record = pl.DataFrame({"tag": tags, "between": between[slots]})
        if (note := binding_note(self._context, name)) is not None:
            old_tags, old_values = decode(note, tuple[memoryview, memoryview])
            old = pl.DataFrame({"tag": array(old_tags, "<u8"), "between": array(old_values, "<f8")})
            record = record.join(old, on=["tag", "between"], how="anti")
            if record.join(old, on="tag", how="semi").height:
                raise Rejected("between_study_variance_changed")
            record = pl.concat((old, record))
        columns = record["tag"].to_numpy().astype("<u8"), record["between"].to_numpy().astype("<f8")
        return {name: encode_note(self._context, [column.data for column in columns])}


def _blocks(share: Share) -> Iterator[tuple[slice, Rows | slice, Rows]]:
    """Runs of the share's entries, with their slots and rows."""
    for start in range(0, share.slots.size, BLOCK_VARIANTS):
        part = slice(start, start + BLOCK_VARIANTS)
        slots = share.slots[part]
        whole = slots[-1] - slots[0] + 1 == slots.size
        yield part, slice(slots[0], slots[-1] + 1) if whole else slots, share.rows[part]


def _put(
    words: NDArray[np.int64], layout: Layout, slots: Rows | slice, values: Mapping[str, Floats]
) -> None:
    for name, column in layout.columns.items():
        for row, encoded in zip(words[column.rows], column.scale.encode(values[name]), strict=True):
            row[slots] = encoded


def _fill_fixed(
    words: NDArray[np.int64],
    statistics: Statistics,
    share: Share,
    allowed: Allowed,
    layout: Layout,
    span: Span,
) -> None:
    for part, slots, rows in _blocks(share):
        flipped = share.flipped[part]
        sign = 1.0 - 2.0 * flipped
        beta, weight = statistics.beta[rows] * sign, 1 / np.square(statistics.error[rows])
        # `fmax` makes zeros of NaNs, all of which are in columns that are not allowed.
        n = np.rint(np.fmax(statistics.n[rows], 0)) * allowed.n[slots]
        frequency = np.fmax(statistics.frequency[rows] * sign + flipped, 0)
        frequency *= np.where(allowed.frequency_weighted[slots], n, 2.0**span.most_n)
        values = {
            "weight": weight,
            "effect": weight * beta,
            "chi2": weight * beta * beta * allowed.q[slots],
            "weight2": weight * weight * allowed.random[slots],
            "frequency": frequency * allowed.frequency[slots],
        }
        _put(words, layout, slots, values)
        words[-1][slots] = n.astype(np.int64) << VOTES_BITS | share.votes[part]


def _checked(between: Floats, allowed: Allowed) -> Floats:
    if not (np.isfinite(between) & (between >= 0)).all():
        raise Rejected("malformed")
    if ((between > 0) & ~allowed.random).any():
        raise Rejected("too_few_holders")
    return between


def _fill_random(
    words: NDArray[np.int64], statistics: Statistics, share: Share, layout: Layout, between: Floats
) -> None:
    """`words` has a column for each slot whose τ² is above zero."""
    asked = np.flatnonzero(between)
    for part, slots, rows in _blocks(share):
        wanted = between[slots] > 0
        weight = 1 / (np.square(statistics.error[rows]) + between[slots])[wanted]
        beta = (statistics.beta[rows] * (1.0 - 2.0 * share.flipped[part]))[wanted]
        columns = np.searchsorted(asked, share.slots[part][wanted])
        _put(words, layout, columns, {"weight": weight, "effect": weight * beta})


def participant(context: SiteContext) -> MetaSite:
    task = context.job.task
    if not isinstance(task, MetaTask):
        raise BrokenInvariantError("not a gwas-meta job")

    def load() -> tuple[pl.DataFrame, dict[str, bytes]]:
        file = read_sumstats(context.data, context.columns)
        roles = repr(sorted(file.headings.items())).encode()
        return file.table, {"file": hash_files(context.data), "roles": roles}

    # A file has one trait. If a job could name it, a new name would escape the site's records.
    site = MetaSite(context, task, "", load, keep=False)
    n = site.listed(task.match == "rsid").statistics.n
    site.profile = Profile(round(np.max(n, initial=1, where=n <= MAX_SAMPLES)))
    return site
