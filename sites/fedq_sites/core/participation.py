"""A site's part in one job: admitting it, answering its questions, training, and its end."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec

from fedq.contract import Learner, Participant, SiteContext, decode
from fedq.errors import FedqError, Rejected
from fedq.kinds import open_participant
from fedq.protocol.identity import verify
from fedq.protocol.layout import Setup
from fedq.protocol.messages import (
    Brief,
    End,
    SiteState,
    Status,
    content_hash,
    model_stream,
    stream_name,
)
from fedq_sites.core.download import Download
from fedq_sites.core.reply import Reply
from fedq_sites.core.seat import Seat
from fedq_sites.core.setup import AwaitingApproval, Grant, JobRequest
from fedq_sites.core.updates import Updates


@dataclass(frozen=True)
class _Notary:
    seat: Seat

    def sign(self, body: bytes) -> bytes:
        return self.seat.setup.identity.sign("statement", self.seat.id + body)

    def verify(self, site: str, body: bytes, signature: bytes) -> None:
        if (key := self.seat.setup.roster.sites.get(site)) is None:
            raise Rejected("other_roster")
        verify(key, "statement", self.seat.id + body, signature)


class Participation:
    def __init__(self, seat: Seat) -> None:
        self.seat = seat
        self.updates: Updates | None = None
        self.awaiting: str | None = None
        self.finished = bool(seat.host.get(seat.prefix + "finished", bool))
        self._host = seat.host
        self._brief = Brief(seat.id)
        self._setup: Setup | None = None
        self._replies: dict[bytes, Reply] = {}
        self._setup_download = Download(seat.link, self._on_setup)
        self._final_download = Download(seat.link, self._hand_over_final_model)
        if self.finished or seat.setup.leaving:
            return
        if raw := seat.host.get(seat.prefix + "setup", bytes):
            self._adopt(raw)
        spent = seat.ledger.spent_apart_from(seat.id.hex())
        request = JobRequest(seat.id.hex(), seat.job, spent)
        seat.start("opening", lambda: self._open(request), self._on_opened)

    @property
    def folder(self) -> Path:
        return self.seat.setup.jobs_folder / self.seat.name

    @property
    def over(self) -> bool:
        return self.finished or self.seat.error is not None

    @property
    def state(self) -> SiteState:
        if self.seat.error or self.seat.setup.leaving:
            return "failed" if self.seat.error else "left"
        if self.seat.participant is None:
            return "awaiting_approval" if self.awaiting is not None else "opening"
        return "spent" if self.updates and self.updates.out_of_budget else "joined"

    def status(self) -> Status:
        seat, updates, state = self.seat, self.updates, self.state
        revision = seat.setup.roster.revision
        if self.finished or state in ("failed", "left"):
            return Status(
                seat.id, revision, state, spending=seat.ledger.signed, finished=self.finished
            )
        announced = seat.participant and not self._brief.has_profile
        return Status(
            job=seat.id,
            roster_revision=revision,
            state=state,
            profile=seat.participant.profile if seat.participant and announced else None,
            spending=seat.ledger.signed,
            sequence=updates.progress.sequence if updates else 0,
            training=updates.busy if updates else False,
            offer=updates.offered.record.offer if updates and updates.offered else None,
            tickets=tuple(updates.spent) if updates else (),
            answers={question: reply.answer for question, reply in self._replies.items()},
        )

    def on_brief(self, brief: Brief) -> None:
        self._brief = brief
        if self.finished or self.state in ("failed", "left"):
            return
        if brief.end and self.seat.participant is None and self.awaiting is not None:
            self._on_end(End(brief.end.failed))
        if self.seat.participant is None:
            return
        if brief.setup and self._setup is None:
            if self._setup_download.fetch(stream_name("setup", brief.setup.hash), brief.setup):
                self.seat.link.restate()
        elif self.updates:
            self.updates.on_brief(brief)
        if brief.questions is not None:
            self._follow_questions(brief)
        if brief.end:
            self._on_end(brief.end)

    # Opening

    def _open(self, request: JobRequest) -> tuple[Participant, Grant] | str:
        """The participant, or why the job must wait for the operator."""
        setup, stored = self.seat.setup, self._host.stored

        def recall(name: str) -> bytes | None:
            raw = stored.record(self._note_key(name))
            return None if raw is None else msgspec.msgpack.decode(raw, type=bytes)

        try:
            grant = setup.policy.admit(request)
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            context = SiteContext(
                name=setup.name,
                job=request.job,
                data=setup.data,
                folder=self.folder,
                entropy=self._host.entropy,
                notary=_Notary(self.seat),
                recall=recall,
                trainer=setup.trainer,
                columns=grant.columns,
                release_again=grant.release_again,
            )
            participant = open_participant(context)
            setup.policy.afford(request, participant.plan)
        except AwaitingApproval as awaiting:
            return str(awaiting)
        return participant, grant

    def _on_opened(self, opened: tuple[Participant, Grant] | str) -> None:
        seat = self.seat
        seat.link.restate()
        if isinstance(opened, str):
            self.awaiting = opened
            self._host.log("warning", "job awaits approval", job=seat.name, why=opened)
        elif not seat.ledger.covers(seat.id.hex(), opened[0].plan):
            seat.fail(
                FedqError(
                    "This site's data or trainer has changed since the job began, so what it has "
                    "spent no longer fits the job's privacy plan.",
                    "Put them back as they were, or ask the coordinator for a new job.",
                )
            )
        else:
            seat.participant, seat.grant = opened
            profile = seat.participant.profile
            self._host.log("info", "joined the job", job=seat.name, samples=profile.samples)
            seat.audit(
                "profile",
                "the policy admits the job",
                samples=profile.samples,
                description_bytes=len(profile.description),
            )
            self._prepare_learner()
        self.on_brief(self._brief)

    def _on_setup(self) -> None:
        if (content := self._setup_download.take()) is not None:
            self._adopt(raw := content.tobytes())
            self._host.put(self.seat.prefix + "setup", raw)
            self._prepare_learner()
            self.seat.link.restate()
            self.on_brief(self._brief)

    def _adopt(self, raw: bytes) -> None:
        self._setup = decode(raw, Setup)
        self.updates = Updates(self.seat, self._setup.layout, content_hash(raw))

    def _prepare_learner(self) -> None:
        participant, setup = self.seat.participant, self._setup
        if participant and setup:
            self.seat.start(
                "preparing", lambda: participant.learner(setup.preparation), self._on_learner
            )

    def _on_learner(self, learner: Learner) -> None:
        if self.updates is None:
            return
        self.seat.can_train, self.updates.learner = True, learner
        self._store_notes(learner.notes)
        if self.updates.out_of_budget:
            self.seat.link.restate()
        self.updates.train_if_ready()
        self._hand_over_final_model()

    def _store_notes(self, notes: Mapping[str, bytes]) -> None:
        for name, note in notes.items():
            self._host.put(self._note_key(name), note)

    def _note_key(self, name: str) -> str:
        return f"data/{self.seat.setup.dataset}/note/{name}"

    # Questions and the end

    def _follow_questions(self, brief: Brief) -> None:
        asked = {question.id: question for question in brief.questions or ()}
        for over in [id for id in self._replies if id not in asked]:
            self._replies.pop(over).close()
        for question in asked.values():
            if question.id not in self._replies:
                self._replies[question.id] = Reply(self.seat, question.id)
            self._replies[question.id].follow(question)

    def _on_end(self, end: End) -> None:
        if end.head is None:
            self._finish(keep_state=end.failed)
        elif self._final_download.fetch(model_stream(end.head, 0), end.head.model):
            self.seat.link.restate()

    def _hand_over_final_model(self) -> None:
        learner, setup = self.updates and self.updates.learner, self._setup
        if not learner or not setup or (packed := self._final_download.take()) is None:
            return
        self.seat.start(
            "finishing",
            lambda: learner.finish(setup.layout.split(setup.layout.unpack(packed, 32))),
            lambda _: self._finish(keep_state=False),
        )

    def _finish(self, *, keep_state: bool) -> None:
        """A job that failed can be run again, so its state stays."""
        seat = self.seat
        self.finished = seat.closed = True
        seat.link.forget_all()
        seat.link.ask()
        self._host.log("info", "job ended", job=seat.name, failed=keep_state)
        if not keep_state:
            self._host.delete_under(seat.prefix)
            self._host.put(seat.prefix + "finished", True)
