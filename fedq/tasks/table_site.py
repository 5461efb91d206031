"""A site's half of `linear`, `logistic`, `softmax` and `mlp`."""

from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

import msgspec
import numpy as np

from fedq.contract import (
    MAX_DESCRIPTION_BYTES,
    Charge,
    Contribution,
    Profile,
    SiteContext,
    Statement,
    decode,
)
from fedq.errors import FedqError, Rejected
from fedq.job import table_task
from fedq.privacy.noise import Noise
from fedq.protocol.identity import digest
from fedq.tasks import probes
from fedq.tasks.budget import Budget
from fedq.tasks.evaluation import EVALUATE, Exam
from fedq.tasks.messages import REVISION, Description, Preparation, roles
from fedq.tasks.network import Examples, Floats
from fedq.tasks.panel import (
    EXACT_COPIES,
    GENOTYPES,
    LIST_VARIANTS,
    NOISED_COPIES,
    CopiesAsked,
    Listing,
)
from fedq.tasks.records import Records
from fedq.tasks.schema import FORMAT, Column, Schema, check_format
from fedq.tasks.sources import read_source
from fedq.tasks.summaries_exact import Words
from fedq.tasks.table_learner import TableLearner

T = TypeVar("T")


class _StoredNote(msgspec.Struct):
    format: int
    entries: msgspec.Raw


class _Note(Generic[T]):
    """What a site remembers of a data set from job to job: a mapping from names to `kind`."""

    def __init__(self, recall: Callable[[str], bytes | None], name: str, kind: type[T]) -> None:
        self._name = f"table/{name}"
        self.entries: dict[str, T] = {}
        if stored := recall(self._name):
            note = msgspec.msgpack.decode(stored, type=_StoredNote)
            check_format(note.format, "This site's record of earlier jobs")
            self.entries = msgspec.msgpack.decode(note.entries, type=dict[str, kind])  # type: ignore[valid-type]

    def adding(self, entries: dict[str, T]) -> dict[str, bytes]:
        """The notes to store; none if they would change nothing."""
        merged = self.entries | entries
        if merged == self.entries:
            return {}
        return {self._name: msgspec.msgpack.encode({"format": FORMAT, "entries": merged})}


def participant(context: SiteContext) -> "TableSite":
    return TableSite(context)


class TableSite:
    def __init__(self, context: SiteContext) -> None:
        self._context = context
        self._job = job = context.job
        self._records = Records(job, read_source(context.data, context.folder), context.columns)
        self._listing = self._list_variants()
        self._roles = roles(table_task(job), self._records.features)
        self._budget = Budget(job)
        self._update = self._budget.update(self._records.samples)
        self._split: tuple[Schema, tuple[Examples, Examples]] | None = None
        self.plan = self._budget.plan(self._update)
        self.profile = Profile(self._records.samples, self._describe())

    def answer(self, name: str, payload: bytes) -> Contribution | Statement:
        if name == probes.NOISED:
            return self._noised_summaries(payload)
        if name == probes.EXACT and not self._job.private:
            return self._exact_summaries(payload)
        if name == EVALUATE and self._job.evaluation.holdout:
            return self._evaluate(decode(payload, Exam))
        if name == LIST_VARIANTS and self._listing:
            return Statement(msgspec.msgpack.encode(self._listing))
        if name in (EXACT_COPIES, NOISED_COPIES) and self._listing:
            return self._copies(decode(payload, CopiesAsked).keys, exact=name == EXACT_COPIES)
        raise Rejected("unknown_question")

    def learner(self, preparation: bytes) -> TableLearner:
        try:
            prepared = decode(preparation, Preparation)
        except Rejected:
            raise FedqError(
                "The aggregator's description of the model is malformed.",
                "Check that both run the same version of fedq.",
            ) from None
        schema = prepared.schema
        train, held_out = self._examples(schema)
        kept = (*schema.features, schema.target) if prepared.summed else ()
        notes = self._summaries().adding(
            {self._slot(c.name): c for c in kept if c.name in self._roles}
        )
        return TableLearner(
            self._context, prepared, train, held_out, self._records.samples, self._update, notes
        )

    def _summaries(self) -> _Note[Column]:
        """Kept apart, so that a job under DP never builds on an exact result."""
        return _Note(self._context.recall, "private" if self._job.private else "open", Column)

    def _slot(self, name: str) -> str:
        return f"{self._roles[name]}/{name}"

    def _describe(self) -> bytes:
        stored = self._summaries().entries
        known = tuple(stored[slot] for slot in map(self._slot, self._roles) if slot in stored)
        while True:
            description = msgspec.msgpack.encode(
                Description(self._records.features, known, REVISION)
            )
            if len(description) <= MAX_DESCRIPTION_BYTES:
                return description
            if not known:
                raise FedqError(
                    f"The features' names come to over {MAX_DESCRIPTION_BYTES >> 10} KiB.",
                    "Shorten them, or choose fewer with task.features.",
                )
            known = known[: len(known) * 3 // 4]

    def _list_variants(self) -> Listing | None:
        cohort, palindromes = self._records.source.genotypes, table_task(self._job).palindromes
        return cohort.listing(palindromes == "strand", self._job.private) if cohort else None

    def _copies(self, keys: tuple[int, ...], exact: bool) -> Contribution:
        listed = set(self._listing.keys if self._listing else ())
        if (exact and self._job.private) or not listed.issuperset(keys):
            raise Rejected("other_variants")
        totals = self._records.source.cohort.copy_totals(keys, self._records.shares)
        if exact:
            return self._once(_fixed_point(totals.ravel()), [GENOTYPES])
        return self._noised(totals[0], max(len(keys), 1) ** 0.5, self._budget.preparation)

    def _check_columns(self, names: Iterable[str]) -> None:
        asked = list(names)
        if len(set(asked)) < len(asked) or not self._roles.keys() >= set(asked):
            raise Rejected("other_columns")

    def _noised_summaries(self, payload: bytes) -> Contribution:
        asked = decode(payload, probes.NoisedProbes)
        products = [probe for probe in asked if isinstance(probe, probes.Products)]
        names = [probe.name for probe in asked if not isinstance(probe, probes.Products)]
        self._check_columns([*names, *(column.name for p in products for column in p.columns)])
        if any(isinstance(p, probes.Spelling) and self._roles[p.name] != "label" for p in asked):
            raise Rejected("other_columns")
        counts = probes.histograms(asked, self._records.table, self._records.shares)
        return self._noised(counts, 1.0, self._budget.preparation)

    def _noised(self, values: Floats, sensitivity: float, charge: Charge) -> Contribution:
        noised = Noise(self._context.entropy).perturb(values, charge.noise * sensitivity)
        return Contribution(_fixed_point(noised), charge=charge)

    def _exact_summaries(self, payload: bytes) -> Contribution:
        asked = decode(payload, probes.ExactProbes)
        self._check_columns(probe.name for probe in asked)
        table, told = self._records.table, []
        for probe in asked:
            if isinstance(probe, probes.Levels) and not self._records.holds_levels(probe.name):
                raise Rejected("not_a_category")
            if isinstance(probe, probes.Levels) or self._records.holds_amounts(probe.name):
                told.append(probe.name)
        return self._once(np.concatenate([probe.count(table) for probe in asked]), told)

    def _once(self, values: Words, told: list[str]) -> Contribution:
        """A column's figures go into one exact answer only.

        The protocol gives that answer to one set of sites. Were they in a second answer, for
        another set, the two sums would subtract to one site's figures.
        """
        mark = digest("exact summaries", values.tobytes())
        released = _Note(self._context.recall, "released", bytes)
        if any(released.entries.get(name, mark) != mark for name in told):
            raise Rejected("already_released")
        return Contribution(values, notes=released.adding(dict.fromkeys(told, mark)))

    def _evaluate(self, exam: Exam) -> Contribution:
        # A schema that does not fit ends the job here. Refusals would answer questions for free.
        _, held_out = self._examples(exam.schema)
        totals = exam.tally(held_out)
        if exam.team is None:
            return self._noised(totals, exam.sensitivity, self._budget.evaluation)
        team, target = frozenset(exam.team), self._records.target
        teams = _Note(self._context.recall, "teams", frozenset[str])
        if self._job.private or teams.entries.get(target, team) != team:
            raise Rejected("already_released")
        return Contribution(_fixed_point(totals), members=team, notes=teams.adding({target: team}))

    def _examples(self, schema: Schema) -> tuple[Examples, Examples]:
        if self._split is None or self._split[0] != schema:
            check_format(schema.format, "The job's model")
            self._records.check_schema(schema)
            self._split = schema, self._records.split(schema)
        return self._split[1]


def _fixed_point(values: Floats) -> Words:
    return np.rint(values * probes.FIXED_POINT).astype(np.int64)
