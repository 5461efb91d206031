"""Runs a task's study against its participants directly, with plain sums and no protocol."""

import random
from dataclasses import dataclass, field

import numpy as np

from fedq.contract import (
    Contribution,
    SiteContext,
    Statement,
    Statements,
    StudyContext,
    Sum,
    Unanswered,
)
from fedq.errors import Rejected
from fedq.kinds import open_participant, open_study
from fedq.protocol.identity import Identity, digest, verify


@dataclass
class PlainNotary:
    name: str

    def sign(self, body):
        return Identity(digest(self.name)).sign("statement", body)

    def verify(self, site, body, signature):
        verify(Identity(digest(site)).public, "statement", body, signature)


@dataclass
class PlainFederation:
    """`notes` outlives a job, as a site's state does."""

    folder: object
    seed: int = 0
    notes: dict = field(default_factory=dict)

    def context(self, job, name, data, **more):
        folder = self.folder / name
        folder.mkdir(parents=True, exist_ok=True)
        entropy = random.Random(f"{self.seed}/{name}").randbytes
        recall = self.notes.setdefault(name, {}).get
        return SiteContext(name, job, data, folder, entropy, PlainNotary(name), recall, **more)

    def run(self, job, paths, earlier_model=None, **more):
        """Returns the study's result and the participants."""
        sites = {n: open_participant(self.context(job, n, p, **more)) for n, p in paths.items()}
        profiles = {name: site.profile for name, site in sites.items()}
        return self.drive(open_study(StudyContext(job, profiles, earlier_model)), sites), sites

    def drive(self, study, sites):
        outcome = None
        while True:
            try:
                question = study.send(outcome)
            except StopIteration as stop:
                return stop.value
            outcome = self.ask(question, sites)

    def ask(self, question, sites):
        answers, missing = {}, {}
        for name in sorted(question.sites or sites):
            try:
                answers[name] = sites[name].answer(question.name, question.payload)
            except Rejected as refusal:
                missing[name] = refusal.reason
        if missing and (question.enough is None or len(answers) < question.enough):
            return Unanswered(missing)
        if not question.summed:
            assert all(isinstance(answer, Statement) for answer in answers.values())
            return Statements({name: answer.body for name, answer in answers.items()})
        assert all(isinstance(answer, Contribution) for answer in answers.values())
        assert len({(a.context, a.values.size) for a in answers.values()}) == 1
        total = np.zeros(next(iter(answers.values())).values.size, np.int64)
        for name, answer in answers.items():
            assert answer.members in (None, frozenset(answers))
            total += answer.values.ravel()
            self.notes[name].update(answer.notes)
        total.flags.writeable = False
        return Sum(tuple(answers), total)
