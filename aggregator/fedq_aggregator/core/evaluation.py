"""Judging the model now and then, beside training, which never waits for it."""

from collections.abc import Mapping

import msgspec

from fedq.contract import Evaluator, Judgement
from fedq.errors import FedqError
from fedq_aggregator.core.federation import Federation
from fedq_aggregator.core.model import GlobalModel
from fedq_aggregator.core.studies import StudyRun

_MOST_HISTORY = 200


class EvaluationRecord(msgspec.Struct):
    history: list[dict[str, float]] = []
    passes: int = 0
    version: int = -1
    stop: bool = False


class Evaluation:
    def __init__(self, federation: Federation, model: GlobalModel) -> None:
        self._federation, self._host, self._model = federation, federation.host, model
        self.record = self._host.get("evaluation", EvaluationRecord) or EvaluationRecord()
        self.evaluator: Evaluator | None = None
        self.run: StudyRun[Judgement | None] | None = None
        self._give_up_s = 0.0
        self._tried_version = -1

    def advance(self, *, final: bool) -> None:
        federation, version = self._federation, self._model.record.version
        if self.run and (
            self._host.now >= self._give_up_s or (final and self._tried_version < version)
        ):
            self._cancel()
        due = self._model.passes >= self.record.passes + federation.job.evaluation.every
        fresh = version not in (self._tried_version, self.record.version)
        if self.evaluator and not self.run and fresh and (due or final):
            present = tuple(
                site.name for site in federation.sites.values() if site.online and site.in_job
            )
            if len(present) >= federation.job.groups.min_size:
                self._begin(self.evaluator, present)

    def _begin(self, evaluator: Evaluator, present: tuple[str, ...]) -> None:
        federation, model = self._federation, self._model
        layout, values, version = model.layout, model.values, model.record.version
        history: list[Mapping[str, float]] = list(self.record.history)
        self._tried_version, self.record.passes = version, model.passes
        self._host.put("evaluation", self.record)
        self._give_up_s = self._host.now + 3 * federation.timing.wait_s
        federation.timers.cancel("evaluation")
        federation.timers.set("evaluation", self._give_up_s, lambda: None)
        self.run = StudyRun(
            federation,
            f"evaluation/{version}",
            lambda: evaluator(layout.split(values), history),
            lambda judgement: self._on_judgement(version, judgement),
            only=present,
        )

    def _on_judgement(self, version: int, judgement: Judgement | FedqError | None) -> None:
        self._cancel()
        if isinstance(judgement, FedqError):
            self._host.log("warning", "evaluation failed", cause=judgement.cause)
        elif judgement:
            record, metrics = self.record, {k: float(v) for k, v in judgement.metrics.items()}
            record.history = [*record.history[-_MOST_HISTORY:], metrics]
            record.version, record.stop = version, record.stop or judgement.stop
            self._host.put("evaluation", record)
            line = {"version": version, "time_s": self._federation.elapsed_s, **metrics}
            self._host.append("metrics", line)
            self._host.log("info", "evaluated", version=version, **metrics)

    def _cancel(self) -> None:
        if self.run:
            self.run.close()
        self.run = None
