"""A task that guards nothing itself, so that whatever is refused, the protocol refused."""

import zlib

import numpy as np

from fedq.contract import Charge, Contribution, Profile, Question, Start, Statement, Sum
from fedq.errors import FedqError, Rejected

SIZE = 1024
UPDATE, QUESTION = Charge(1.0, 5.0), Charge(1.0, 9.0)


def step_of(name):
    """The secret that each of a site's updates adds to the model."""
    return np.random.default_rng(zlib.crc32(name.encode())).standard_normal(SIZE, np.float32)


def counts_of(name):
    """The secret that a site puts into one-off sums."""
    return np.abs(1000 * step_of(name)).astype(np.int64)


def initial():
    return {"w": np.zeros(SIZE, np.float32)}


class Participant:
    def __init__(self, context):
        self._name, self._recall, job = context.name, context.recall, context.job
        self.profile = Profile(int(context.data.read_text()))
        self.charge, self.notes = UPDATE if job.private else None, {}
        updates = Charge(UPDATE.rate, UPDATE.noise, job.training.updates)
        self.plan = (updates, QUESTION) if job.private else ()

    def answer(self, name, payload):
        """A payload is how many of the counts to give; the rest are zero."""
        counts = counts_of(self._name)
        counts[int(payload) if payload.isdigit() else SIZE :] = 0
        match name:
            case "exact":
                return Contribution(counts)
            case "noised":
                return Contribution(counts, charge=QUESTION)
            case "named":
                return Contribution(counts, members=frozenset("abc"))
            case "once" if not self._recall("told"):
                return Contribution(counts, notes={"told": b"yes"})
            case "list":
                return Statement(self._name.encode())
        raise Rejected("not_answered")

    def learner(self, preparation):
        return self

    def fit(self, weights):
        return {"w": weights["w"] + step_of(self._name)}

    def finish(self, weights):
        pass


def study(context):
    yield Question("list", enough=3, summed=False)
    return (yield from study_of_one_sum(context))


def study_of_one_sum(context):
    outcome = yield Question("noised" if context.job.private else "exact", enough=3)
    if not isinstance(outcome, Sum):
        raise FedqError(f"The sum failed: {outcome.missing}.")
    return Start(initial())
