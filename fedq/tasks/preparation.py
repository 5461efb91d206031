"""The study's questions about columns: exact sums where they may be had, noised ones otherwise."""

import math
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np
import structlog

from fedq.contract import (
    RELEASE_AGAIN,
    RELEASED_ELSEWHERE,
    RELEASES_FORGOTTEN,
    Outcome,
    Question,
    Sum,
    Unanswered,
)
from fedq.errors import FedqError
from fedq.job import Job, table_task
from fedq.names import name_key
from fedq.tasks import probes
from fedq.tasks import summaries_exact as exact
from fedq.tasks import summaries_noised as noised
from fedq.tasks.budget import PREPARATION_QUESTIONS, Budget
from fedq.tasks.collinear import MAX_STRETCHED_COLUMNS, Stretch, noise_is_low_enough
from fedq.tasks.messages import Role
from fedq.tasks.probes import ColumnProbe, ExactProbe, Levels, Moments, NoisedProbe, Products
from fedq.tasks.schema import Column

log = structlog.get_logger()

_BINARY_CELLS = 16
_Columns = dict[str, Column]
_Summaries = Generator[Question, Outcome, tuple[_Columns, Stretch | None]]


@dataclass(frozen=True)
class Preparer:
    job: Job
    sites: tuple[str, ...] | None
    revision: int
    noised_questions: int = PREPARATION_QUESTIONS
    # The federation's, if the model can be stretched where its columns repeat one another.
    stretchable_samples: Sequence[int] = ()

    def summarise(self, roles: Mapping[str, Role], known: _Columns) -> _Summaries:
        """Adds to what is `known` from earlier jobs."""
        rest = {name: role for name, role in roles.items() if name not in known}
        if not self.job.private:
            known = known | (yield from self._exactly(rest))
            rest = {name: role for name, role in rest.items() if name not in known}
        return (yield from self._under_noise(rest, known))

    def _exactly(self, roles: dict[str, Role]) -> Generator[Question, Outcome, _Columns]:
        """One question, and a second if the first finds text in columns taken for amounts."""
        found: _Columns = {}
        asked = [self._exact_probe(name, role) for name, role in roles.items()]
        while asked:
            outcome = yield self._question(probes.EXACT, asked)
            if not isinstance(outcome, Sum):
                why = str(unanswered(outcome, "give exact sums"))
                log.warning("scaling comes from noised sums, which count in ε", why=why)
                break
            for probe, words in zip(asked, _parts(outcome, asked), strict=True):
                if isinstance(probe, Levels):
                    binary = probe.cells == _BINARY_CELLS
                    found[probe.name] = exact.read_levels(probe.name, words, binary)
                elif column := exact.read_moments(probe.name, words):
                    found[probe.name] = column
                else:
                    roles[probe.name] = "category"
            asked = [Levels(probe.name) for probe in asked if probe.name not in found]
        return found

    def _exact_probe(self, name: str, role: Role) -> ExactProbe:
        if role == "label" and self.job.kind == "logistic":
            return Levels(name, _BINARY_CELLS)
        return Moments(name) if role == "feature" else Levels(name)

    def _under_noise(self, roles: Mapping[str, Role], known: _Columns) -> _Summaries:
        """Each question carries a probe of every unsettled column, and the last one `Products`."""
        inquiries = {name: self._inquiry(name, role, len(roles)) for name, role in roles.items()}
        asked = [next(inquiry) for inquiry in inquiries.values()]
        found, stretch, informed = dict(known), None, False

        def advance(answers: Sequence[noised.Counts | None]) -> Iterator[ColumnProbe]:
            for probe, counts in zip(asked, answers, strict=False):
                try:
                    yield inquiries[probe.name].send(counts)
                except StopIteration as done:
                    found[probe.name] = done.value

        # Even an unanswered question may have been paid for.
        for left in reversed(range(self.noised_questions)):
            products = None if asked and left else self._products(found)
            if not (together := [*asked, products] if products else [*asked]):
                break
            outcome = yield self._question(probes.NOISED, together)
            if isinstance(outcome, Sum):
                answers, informed = self._counts(outcome, together), True
                asked = list(advance(answers))
                stretch = _stretch(products, answers[-1]) if products else None
            elif asked and not left and not informed:
                raise unanswered(outcome, "summarise their columns")
            if products:
                break
        while asked:
            asked = list(advance([None] * len(asked)))
        if lost := [name for name in roles if found[name] == Column(name, noised=True)]:
            log.warning(
                "columns have too few values to be scaled through the noise",
                count=len(lost),
                columns=lost[:20],
            )
        return found, stretch

    def _products(self, found: _Columns) -> Products | None:
        """Of the settled amounts, if there are patients enough to tell their correlations."""
        target, samples = name_key(table_task(self.job).target), self.stretchable_samples
        amounts = tuple(
            c for name, c in sorted(found.items()) if c.levels is None and name != target
        )
        if not samples or not 2 <= len(amounts) <= MAX_STRETCHED_COLUMNS:
            return None
        products = Products(amounts)
        noise = self._noise(len(samples)) * products.unit / sum(samples)
        return products if noise_is_low_enough(len(amounts), noise) else None

    def _inquiry(self, name: str, role: Role, columns: int) -> noised.Inquiry:
        """The target matters most, so it gets more of each question."""
        binary = self.job.kind == "logistic"
        if role == "label":
            return noised.labels(
                name, max(1.0, math.sqrt(columns) / (3 if binary else 1.5)), binary
            )
        if name == name_key(table_task(self.job).target):
            weight = max(1.0, math.sqrt(columns) / 2)
            return noised.feature(name, weight, numeric=True, insist=self.revision >= 2)
        return noised.category(name, 1.0) if role == "category" else noised.feature(name, 1.0)

    def _counts(self, outcome: Sum, asked: Sequence[NoisedProbe]) -> list[noised.Counts]:
        noise = self._noise(len(outcome.sites))
        return [
            noised.Counts(words / (probes.FIXED_POINT * amplitude), noise / amplitude)
            for words, amplitude in zip(
                _parts(outcome, asked), probes.amplitudes(asked), strict=True
            )
        ]

    def _noise(self, sites: int) -> float:
        return Budget(self.job).preparation.noise * math.sqrt(sites)

    def _question(self, name: str, asked: Sequence[ExactProbe | NoisedProbe]) -> Question:
        return Question(name, msgspec.msgpack.encode(asked), self.sites, self.job.groups.min_size)


def _stretch(products: Products, counts: noised.Counts) -> Stretch | None:
    names = [column.name for column in products.columns]
    sums = counts.values.reshape(len(names) + 1, -1) * products.unit
    return Stretch.find(names, sums, counts.noise * products.unit)


def _parts(outcome: Sum, asked: Sequence[ExactProbe | NoisedProbe]) -> list[exact.Words]:
    return np.split(outcome.values, np.cumsum([probe.size for probe in asked])[:-1])


def unanswered(outcome: Outcome, purpose: str) -> FedqError:
    missing = outcome.missing if isinstance(outcome, Unanswered) else {}
    reasons = ", ".join(f"{site} ({reason})" for site, reason in missing.items())
    held_back = {RELEASED_ELSEWHERE, RELEASES_FORGOTTEN} & set(missing.values())
    return FedqError(
        f"Too few sites were able to {purpose}: {reasons}.",
        RELEASE_AGAIN if held_back else "See those sites' logs, and start the job again.",
    )
