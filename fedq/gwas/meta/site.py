"""A site's half of a meta-analysis. `holders` decides which variants leave; this, which columns."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import polars as pl
import structlog
from blake3 import blake3
from numpy.typing import NDArray

from fedq.contract import Charge, Contribution, Learner, Profile, SiteContext, Statement, decode
from fedq.errors import BrokenInvariantError, FedqError, Rejected
from fedq.gwas.census.holders import VOTES_BITS, Holder, Share
from fedq.gwas.census.lists import BY_NAME, VARIANTS, Census
from fedq.gwas.faults import in_words, write_dropped
from fedq.gwas.meta.screening import Statistics, screen
from fedq.gwas.meta.sums import FIXED, MAX_SAMPLES, RANDOM, SIZED, Allowed, Layout, Request
from fedq.gwas.releases import CORRECTION, DATA, binding_note, encode_note, hash_files, pin
from fedq.gwas.settings import MetaTask, SharedSettings
from fedq.gwas.sumstats.carriers import GIVE_N, Floors
from fedq.gwas.sumstats.reader import read_sumstats
from fedq.gwas.variants import Floats, Keys, Rows, blocks
from fedq.gwas.wire import array

# Small enough that a block's working arrays stay in the processor's cache.
BLOCK_VARIANTS = 1 << 14

log = structlog.get_logger()
# What `screen` takes, and hashes of what it came from.
Loaded = tuple[pl.DataFrame, Floors, dict[str, bytes]]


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
        load: Callable[[], Loaded],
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
            _fill_fixed(words, statistics, share, allowed, layout)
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
        (table, floors, sources), report = self._load(), self._context.folder / name
        screened = screen(table, floors, self._settings, by_name)
        write_dropped(report, table.select("line", variant="name"), screened.faults)
        del table
        variants, statistics = screened.variants, screened.statistics
        log.debug("variants read", usable=len(variants), **screened.dropped)
        if rare := screened.dropped.get("rare_without_n"):
            log.warning(f"{rare:,} variants may be too rare to leave. {GIVE_N}")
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
        name, slots = f"gwas/between/{self._trait}", (between > 0) & (share.rows >= 0)
        tags: Keys = share.tally.keys[slots] ^ statistics.error[share.rows[slots]].view(np.uint64)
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


def _fill_fixed(
    words: NDArray[np.int64], statistics: Statistics, share: Share, allowed: Allowed, layout: Layout
) -> None:
    for block in blocks(share.tally.size, BLOCK_VARIANTS):
        rows, flipped = share.rows[block], share.flipped[block]
        sign = 1.0 - 2.0 * flipped
        beta, weight = _weighted(statistics, rows, sign, 0)
        # `fmax` makes zeros of NaNs, all of which are in columns that are not allowed.
        n = np.rint(np.fmax(_held(statistics.n, rows), 0)) * allowed.n[block]
        frequency = np.fmax(_held(statistics.frequency, rows) * sign + flipped, 0)
        frequency *= np.where(allowed.frequency_weighted[block], n, 2.0**layout.span.most_n)
        values = {
            "weight": weight,
            "effect": weight * beta,
            "chi2": weight * beta * beta * allowed.q[block],
            "weight2": weight * weight * allowed.random[block],
            "frequency": frequency * allowed.frequency[block],
        }
        layout.put(words[:, block], values)
        words[-1, block] = n.astype(np.int64) << VOTES_BITS | share.votes[block]


def _fill_random(
    words: NDArray[np.int64], statistics: Statistics, share: Share, layout: Layout, between: Floats
) -> None:
    """`words` has a column for each slot whose τ² is above zero."""
    asked = np.flatnonzero(between)
    for block in blocks(asked.size, BLOCK_VARIANTS):
        slots = asked[block]
        sign = 1.0 - 2.0 * share.flipped[slots]
        beta, weight = _weighted(statistics, share.rows[slots], sign, between[slots])
        layout.put(words[:, block], {"weight": weight, "effect": weight * beta})


def _weighted(
    statistics: Statistics, rows: Rows, sign: Floats, between: Floats | float
) -> tuple[Floats, Floats]:
    """β for the counted allele, and its weight."""
    variance = np.square(_held(statistics.error, rows, np.inf)) + between
    return _held(statistics.beta, rows) * sign, 1 / variance


def _held(column: Floats, rows: Rows, otherwise: float = 0) -> Floats:
    values = column[rows]
    values[rows < 0] = otherwise
    return values


def _checked(between: Floats, allowed: Allowed) -> Floats:
    if not (np.isfinite(between) & (between >= 0)).all():
        raise Rejected("malformed")
    if ((between > 0) & ~allowed.random).any():
        raise Rejected("too_few_holders")
    return between


def participant(context: SiteContext) -> MetaSite:
    task = context.job.task
    if not isinstance(task, MetaTask):
        raise BrokenInvariantError("not a gwas-meta job")

    def load() -> Loaded:
        file = read_sumstats(context.data, context.columns)
        roles = repr(sorted(file.headings.items())).encode()
        return file.table, file.floors, {"file": hash_files(context.data), "roles": roles}

    # A file has one trait. If a job could name it, a new name would escape the site's records.
    site = MetaSite(context, task, "", load, keep=False)
    n = site.listed(task.match == "rsid").statistics.n
    site.profile = Profile(round(np.max(n, initial=1, where=n <= MAX_SAMPLES)))
    return site
