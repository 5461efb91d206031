"""Stepping a study through its questions.

An outcome is stored once the study has taken it without error. After a restart the stored
outcomes are sent again, and the study carries on from the first question that has none.
"""

from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import msgspec
import numpy as np

from fedq.contract import Outcome, Question, Statements, Sum, Unanswered
from fedq.errors import FedqError, as_error
from fedq.job import MAX_SUM_SITES
from fedq.protocol.identity import digest
from fedq.protocol.messages import Asked, Parcel
from fedq.protocol.node import Stored
from fedq_aggregator.core.federation import Federation
from fedq_aggregator.core.inquiry import Inquiry

R = TypeVar("R")


class OutcomeRecord(msgspec.Struct):
    summed: list[str] | None = None
    stated: list[str] | None = None
    missing: dict[str, str] = {}
    released: bool = False


@dataclass(frozen=True)
class _Done(Generic[R]):
    result: R


class StudyRun(Generic[R]):
    def __init__(
        self,
        federation: Federation,
        label: str,
        begin: Callable[[], Generator[Question, Outcome, R]],
        on_result: Callable[[R | FedqError], None],
        *,
        on_progress: Callable[[], None] = lambda: None,
        only: tuple[str, ...] | None = None,
    ) -> None:
        """A study for `only` some sites is a passing one, whose outcomes are not stored."""
        self._federation, self._host, self._label = federation, federation.host, label
        self._begin, self._only = begin, only
        self._on_result, self._on_progress = on_result, on_progress
        self._study: Generator[Question, Outcome, R] | None = None
        self.inquiry: Inquiry | None = None
        self.steps = 0
        self._closed = False
        self._step(None, None)

    def close(self) -> None:
        self._closed = True
        self._drop_inquiry()

    def _step(self, asked: Asked | None, outcome: Outcome | None) -> None:
        def then(result: tuple[Question, Asked] | _Done[R] | Exception) -> None:
            if self._closed:
                return
            if isinstance(result, Exception):
                self._drop_inquiry()  # A rerun asks afresh: the sites may have mended their data.
                self._on_result(as_error(result, "The study"))
                return
            if asked and outcome and self._only is None:
                self._store(asked, outcome)
            self._drop_inquiry()
            if outcome or isinstance(result, _Done):
                self._on_progress()
            if isinstance(result, _Done):
                self._on_result(result.result)
            else:
                question, next_asked = result
                self.inquiry = Inquiry(
                    self._federation, question, next_asked, lambda o: self._step(next_asked, o)
                )

        self._host.start("study", lambda: self._advance(outcome), then)

    def _advance(self, outcome: Outcome | None) -> tuple[Question, Asked] | _Done[R]:
        self._study = self._study or self._begin()
        while True:
            try:
                question = self._study.send(outcome) if outcome else next(self._study)
            except StopIteration as stop:
                return _Done(stop.value)
            self.steps += 1
            payload = Parcel.of(question.payload)
            whom = ",".join(question.sites or ()).encode()
            parts = f"{self._label}/{self.steps}/{question.name}".encode(), whom, payload.hash
            asked = Asked(digest("question", *parts)[:16], question.name, payload)
            if (outcome := _load(self._host.stored, _key(asked))) is None:
                return self._addressed(question), asked

    def _addressed(self, question: Question) -> Question:
        count = len(question.sites or self._federation.sites)
        if question.summed and question.enough is None and count > MAX_SUM_SITES:
            raise FedqError(f"One sum takes at most {MAX_SUM_SITES} sites; this job has {count}.")
        if self._only is None:
            return question
        named = question.sites or self._only
        return replace(question, sites=tuple(name for name in named if name in self._only))

    def _drop_inquiry(self) -> None:
        if self.inquiry:
            self.inquiry.close()
        self.inquiry = None

    def _store(self, asked: Asked, outcome: Outcome) -> None:
        key = _key(asked)
        match outcome:
            case Sum(sites, values):
                self._host.put(key, OutcomeRecord(summed=list(sites)))
                self._host.put(key + "/sum", values)
            case Statements(by_site):
                self._host.put(key, OutcomeRecord(stated=list(by_site)))
                for name, body in by_site.items():
                    self._host.put(f"{key}/by/{name}", np.frombuffer(body, np.uint8))
            case Unanswered(missing, released):
                self._host.put(key, OutcomeRecord(missing=dict(missing), released=released))


def _key(asked: Asked) -> str:
    return f"outcome/{asked.id.hex()}"


def _load(stored: Stored, key: str) -> Outcome | None:
    """None if it was never stored or is damaged: then the question is asked again."""
    if (raw := stored.record(key)) is None:
        return None
    record = msgspec.msgpack.decode(raw, type=OutcomeRecord)
    if record.summed is not None:
        if (values := stored.array(key + "/sum")) is None:
            return None
        values.flags.writeable = False
        return Sum(tuple(record.summed), values)
    if record.stated is not None:
        arrays = ((name, stored.array(f"{key}/by/{name}")) for name in record.stated)
        bodies = {name: array.tobytes() for name, array in arrays if array is not None}
        return Statements(bodies) if len(bodies) == len(record.stated) else None
    return Unanswered(record.missing, record.released)
