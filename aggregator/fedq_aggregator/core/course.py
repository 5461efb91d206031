"""The course of a job: waiting for sites, its study, training, and its end."""

import math
from functools import partial
from typing import Literal

import msgspec
import numpy as np

from fedq.contract import Findings, Profile, Start, StudyContext
from fedq.errors import FedqError
from fedq.kinds import open_study
from fedq.protocol.messages import End, Parcel, model_stream
from fedq.protocol.node import Ending
from fedq.protocol.transfer import Source
from fedq_aggregator.core.federation import Federation
from fedq_aggregator.core.inquiry import Inquiry
from fedq_aggregator.core.studies import StudyRun
from fedq_aggregator.core.training import Training, TrainingRecord, too_few_sites

Phase = Literal["joining", "preparing", "studying", "training", "ending"]


class Course:
    def __init__(self, federation: Federation) -> None:
        self._federation, self._host = federation, federation.host
        self.study: StudyRun[Start | Findings] | None = None
        self.training: Training | None = None
        self.findings: Findings | None = None
        self.ending: Ending | None = None
        self.end: End | None = None
        # Sites that have neither joined nor gone since the aggregator started.
        self.awaited = dict.fromkeys(federation.sites)
        self._present: set[str] = set()
        self._gone: set[str] = set()
        self._quorum_s = math.inf
        if (earlier := federation.setup.earlier_model) and not self._host.keys("profiles"):
            self._host.put("earlier_model", np.frombuffer(earlier, np.uint8))
        if record := self._host.get("training", TrainingRecord):
            self.training = Training(federation, record)
        profiles = self._host.get("profiles", dict[str, Profile])
        if profiles and (record is None or record.evaluated):
            self._begin_study(profiles)

    @property
    def phase(self) -> Phase:
        if self.end or self.training:
            return "ending" if self.end else "training"
        if self.study is None:
            return "joining"
        return "preparing" if self._federation.job.trains else "studying"

    @property
    def failure(self) -> str | None:
        return self.ending.error.cause if self.ending and self.ending.error else None

    @property
    def inquiries(self) -> list[Inquiry]:
        runs = self.study, self.training and self.training.evaluation.run
        return [run.inquiry for run in runs if run and run.inquiry]

    @property
    def replaying(self) -> bool:
        """Whether the study has yet to find its place after a restart."""
        return self.study.inquiry is None if self.study else not (self.training or self.end)

    def advance(self) -> None:
        federation = self._federation
        for site in federation.changed.values():
            if site.status and (site.gone or site.record.state in ("joined", "spent")):
                self.awaited.pop(site.name, None)
            present = site.in_job and site.name not in self.awaited
            for names, belongs in (self._present, present), (self._gone, site.gone):
                (names.add if belongs else names.discard)(site.name)
        if self.end:
            return
        for inquiry in self.inquiries:
            if federation.changed:
                inquiry.stir()
            inquiry.advance()
        if training := self.training:
            training.advance(paused=federation.setup.wait_for_all and bool(self.awaited))
            if training.ending and not training.evaluation.run and not self.study:
                self._finish(training.ending)
        elif self.study is None:
            self._await_sites()

    def _await_sites(self) -> None:
        federation, timing, least = self._federation, self._federation.timing, self._min_size
        if len(federation.sites) - len(self._gone) < least:
            return self._finish(Ending(too_few_sites(federation)))
        if len(self._present) < least or (self.awaited and federation.setup.wait_for_all):
            return None
        self._quorum_s = min(self._quorum_s, self._host.now)
        # Only a GWAS waits for its named sites.
        deadline_s = self._quorum_s + (timing.wait_s if federation.job.trains else timing.expire_s)
        if self.awaited and self._host.now < deadline_s:
            return federation.timers.set("start", deadline_s, lambda: None)
        if self.awaited:
            self._host.log("warning", "starting without some sites", absent=list(self.awaited))
        present = (federation.sites[name] for name in sorted(self._present))
        return self._begin_study({site.name: site.profile for site in present if site.profile})

    @property
    def _min_size(self) -> int:
        return self._federation.job.groups.min_size

    def _begin_study(self, profiles: dict[str, Profile]) -> None:
        earlier = self._host.array("earlier_model")
        context = StudyContext(
            self._federation.job, profiles, None if earlier is None else earlier.tobytes()
        )

        # Stored with its first outcome, so a study that fails at once takes the sites afresh.
        keep = partial(self._host.put, "profiles", profiles)
        begin = partial(open_study, context)
        self.study = StudyRun(self._federation, "study", begin, self._on_result, on_progress=keep)

    def _on_result(self, result: Start | Findings | FedqError) -> None:
        self.study = None
        if isinstance(result, Start):
            try:
                return self._begin_training(result)
            except FedqError as error:
                result = error
        if isinstance(result, Findings):
            self.findings = result
            return self._finish(Ending())
        return self._finish(Ending(result))

    def _begin_training(self, start: Start) -> None:
        if self.training is None:
            self.training = Training(self._federation, start)
            self._federation.chronicle("training")
            self._host.log("info", "training began", parameters=self.training.model.layout.size)
        self.training.evaluation.evaluator = start.evaluator
        if start.evaluator is None:  # Nothing more will be wanted from the study.
            self._host.delete_under("outcome/")
            self._host.put("earlier_model", None)

    def _finish(self, ending: Ending) -> None:
        self.ending, self.end = ending, End(failed=ending.error is not None)
        if self.training and not ending.error:
            sites = self._federation.sites.values()
            if unheard := [site.name for site in sites if not site.record.landed]:
                self._host.log("warning", "the model has no update from", sites=unheard[:20])
            model = self.training.model
            head = msgspec.structs.replace(model.snapshot.head, model=Parcel.of(model.values))
            self.end = End(head=head)
            for site in self._federation.sites.values():
                site.link.provide(model_stream(head, 0), Source.of(model.values))
        self._federation.chronicle("ended", failed=self.end.failed)
        self._federation.tell_all()
