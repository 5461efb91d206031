"""A training job once it has its initial model: its parts, and when it is over."""

import math

import msgspec

from fedq.contract import Start
from fedq.errors import FedqError
from fedq.protocol.layout import Layout, Setup
from fedq.protocol.messages import Parcel, Status, decode, encode, stream_name
from fedq.protocol.node import Ending
from fedq.protocol.transfer import Source
from fedq_aggregator.core.evaluation import Evaluation
from fedq_aggregator.core.federation import Federation, Member
from fedq_aggregator.core.groups import Groups
from fedq_aggregator.core.matching import OpenMatching
from fedq_aggregator.core.model import GlobalModel
from fedq_aggregator.core.orders import Orders
from fedq_aggregator.core.pods import PodMatching


class TrainingRecord(msgspec.Struct):
    setup: bytes
    metadata: dict[str, str]
    evaluated: bool


class Training:
    def __init__(self, federation: Federation, origin: Start | TrainingRecord) -> None:
        self._federation, self._host = federation, federation.host
        if isinstance(origin, Start):
            layout = Layout.of(origin.weights, origin.statistics)
            self.model = GlobalModel(federation, layout, layout.flatten(origin.weights))
            setup = encode(Setup(layout, origin.preparation))
            origin = TrainingRecord(setup, dict(origin.metadata), origin.evaluator is not None)
            self._host.put("training", origin)
        else:
            self.model = GlobalModel(federation, decode(origin.setup, Setup).layout)
        self.record, self.setup = origin, Parcel.of(origin.setup)
        self.groups = Groups(federation, self.model)
        self.orders = Orders(federation, self.model, self.setup.hash)
        self.evaluation = Evaluation(federation, self.model)
        kind = PodMatching if federation.job.in_pods else OpenMatching
        self._matching = kind(federation, self.model, self.groups, self.orders)
        self.ending: Ending | None = None
        self._unable: set[str] = set()  # Sites that will make no more offers.
        self._stuck_s = math.inf
        for member in federation.members.values():
            member.link.provide(stream_name("setup", self.setup.hash), Source.of(origin.setup))
            federation.touch(member)
            federation.tell(member)

    @property
    def target(self) -> int:
        return self._federation.job.training.updates * len(self._federation.members)

    def on_status(self, member: Member, status: Status, *, returned: bool) -> None:
        self.groups.on_status(member, status)
        self.orders.on_status(member, status, returned=returned)

    def advance(self, *, paused: bool) -> None:
        federation = self._federation
        while not self.ending:
            for member in federation.changed.values():
                self.groups.review_groups_of(member)
            self.groups.review()
            changed, federation.changed = federation.changed, {}
            for member in changed.values():
                self._matching.consider(member)
                (self._unable.discard if member.may_train else self._unable.add)(member.name)
            self.ending = self._find_ending()
            if self.ending:
                self._stop()
            elif not paused:
                self._matching.match()
            if not federation.changed:
                break
        if not paused and not (self.ending and self.ending.error):
            self.evaluation.advance(final=self.ending is not None)

    def _stop(self) -> None:
        if self.ending and not self.ending.error:
            self.groups.expire_all()
        for member in self._federation.members.values():
            self.orders.cancel(member)

    def _find_ending(self) -> Ending | None:
        federation, now = self._federation, self._host.now
        reached = not federation.job.private and self.model.record.updates >= self.target
        if reached or self.evaluation.record.stop:
            return Ending()
        if not self._unable or self.groups.moving:
            self._stuck_s = math.inf
            return None
        able = [m for m in federation.members.values() if m.may_train or m.offer]
        spent = any(m.record.state == "spent" for m in federation.members.values())
        if not self._matching.could_form({member.name for member in able}):
            # Only stalled groups could still land, and an absent site never stops the job.
            patience_s = federation.timing.wait_s if self.groups.open else 0.0
        elif spent and not self._matching.could_form({m.name for m in able if m.online}):
            patience_s = federation.timing.expire_s
        else:
            self._stuck_s = math.inf
            return None
        self._stuck_s = min(self._stuck_s, now)
        deadline_s = max(self._stuck_s, self.groups.landed_s) + patience_s
        if now < deadline_s:
            federation.timers.set("stuck", deadline_s, lambda: None)
            return None
        gone = [member for member in federation.members.values() if member.gone]
        if any(m.record.state == "failed" for m in gone) and not (
            spent and 2 * self.model.record.updates >= self.target
        ):
            return Ending(too_few_sites(federation))
        return Ending()


def too_few_sites(federation: Federation) -> FedqError:
    gone = [f"{m.name} {m.record.state}" for m in federation.members.values() if m.gone]
    return FedqError(
        f"Too few sites are left to form a group of {federation.job.groups.min_size}: "
        f"{', '.join(gone)}.",
        "The cause is in each site's own log. Put it right and run the job again: it resumes.",
    )
