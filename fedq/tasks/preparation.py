"""The study's questions about columns: exact sums where they may be had, noised ones otherwise."""

import math
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np
import structlog

from fedq.contract import Outcome, Question, Sum, Unanswered
from fedq.errors import FedqError
from fedq.job import Job, table_task
from fedq.names import name_key
from fedq.tasks import probes
from fedq.tasks import summaries_exact as exact
from fedq.tasks import summaries_noised as noised
from fedq.tasks.budget import PREPARATION_QUESTIONS, Budget
from fedq.tasks.messages import Role
from fedq.tasks.probes import ExactProbe, Levels, Moments, NoisedProbe
from fedq.tasks.schema import Column

log = structlog.get_logger()

_BINARY_CELLS = 16
_Summaries = Generator[Question, Outcome, dict[str, Column]]


@dataclass(frozen=True)
class Preparer:
    job: Job
    sites: tuple[str, ...] | None
    noised_questions: int = PREPARATION_QUESTIONS

    def summarise(self, roles: Mapping[str, Role]) -> _Summaries:
        roles = dict(roles)
        found = {} if self.job.private else (yield from self._exactly(roles))
        rest = {name: role for name, role in roles.items() if name not in found}
        if rest and not self.job.private:
            log.warning("exact sums are not to be had, so scaling comes from noised ones")
        return found | (yield from self._under_noise(rest))

    def _exactly(self, roles: dict[str, Role]) -> _Summaries:
        """One question, and a second if the first finds text in columns taken for amounts."""
        found: dict[str, Column] = {}
        asked = [self._exact_probe(name, role) for name, role in roles.items()]
        while asked:
            outcome = yield self._question(probes.EXACT, asked)
            if not isinstance(outcome, Sum):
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

    def _under_noise(self, roles: Mapping[str, Role]) -> _Summaries:
        inquiries = {name: self._inquiry(name, role, len(roles)) for name, role in roles.items()}
        asked = [next(inquiry) for inquiry in inquiries.values()]
        found: dict[str, Column] = {}
        questions, informed = self.noised_questions, False
        while asked:
            answers: Sequence[noised.Counts | None] = [None] * len(asked)
            if questions:
                outcome = yield self._question(probes.NOISED, asked)
                questions -= 1  # Even an unanswered one may have been paid for.
                if not isinstance(outcome, Sum):
                    if not questions and not informed:
                        raise unanswered(outcome, "summarise their columns")
                    continue
                answers, informed = self._counts(outcome, asked), True
            answered, asked = zip(asked, answers, strict=True), []
            for probe, counts in answered:
                try:
                    asked.append(inquiries[probe.name].send(counts))
                except StopIteration as done:
                    found[probe.name] = done.value
        return found

    def _inquiry(self, name: str, role: Role, columns: int) -> noised.Inquiry:
        """The target matters most, so it gets more of each question."""
        binary = self.job.kind == "logistic"
        if role == "label":
            return noised.labels(
                name, max(1.0, math.sqrt(columns) / (3 if binary else 1.5)), binary
            )
        if name == name_key(table_task(self.job).target):
            return noised.feature(name, max(1.0, math.sqrt(columns) / 2), numeric=True)
        return noised.category(name, 1.0) if role == "category" else noised.feature(name, 1.0)

    def _counts(self, outcome: Sum, asked: list[NoisedProbe]) -> list[noised.Counts]:
        noise = Budget(self.job).preparation.noise * math.sqrt(len(outcome.sites))
        return [
            noised.Counts(words / (probes.FIXED_POINT * amplitude), noise / amplitude)
            for words, amplitude in zip(
                _parts(outcome, asked), probes.amplitudes(asked), strict=True
            )
        ]

    def _question(self, name: str, asked: Sequence[ExactProbe | NoisedProbe]) -> Question:
        return Question(name, msgspec.msgpack.encode(asked), self.sites, self.job.groups.min_size)


def _parts(outcome: Sum, asked: Sequence[ExactProbe | NoisedProbe]) -> list[exact.Words]:
    return np.split(outcome.values, np.cumsum([probe.size for probe in asked])[:-1])


def unanswered(outcome: Outcome, purpose: str) -> FedqError:
    missing = outcome.missing if isinstance(outcome, Unanswered) else {}
    reasons = ", ".join(f"{site} ({reason})" for site, reason in missing.items())
    return FedqError(
        f"Too few sites were able to {purpose}: {reasons}.",
        "See those sites' logs, and start the job again.",
    )
