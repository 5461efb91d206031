"""A training job once it has its initial model: its parts, and when it is over."""

import math

import msgspec

from fedq.contract import Start, decode
from fedq.errors import FedqError
from fedq.protocol.layout import Layout, Setup
from fedq.protocol.messages import Parcel, Status, encode, stream_name
from fedq.protocol.node import Ending
from fedq.protocol.transfer import Source
from fedq_aggregator.core.evaluation import Evaluation
from fedq_aggregator.core.federation import Federation, KnownSite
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
        self.orders = Orders(federation, self.model, self.groups, self.setup.hash)
        self.evaluation = Evaluation(federation, self.model)
        kind = PodMatching if federation.job.in_pods else OpenMatching
        self._matching = kind(federation, self.model, self.groups, self.orders)
        self.ending: Ending | None = None
        # Sites that have an offer or may make one; those of them online; sites out of budget.
        self._able: set[str] = set()
        self._able_online: set[str] = set()
        self._spent: set[str] = set()
        self._stuck_s = math.inf
        for site in federation.sites.values():
            site.link.provide(stream_name("setup", self.setup.hash), Source.of(origin.setup))
            federation.touch(site)
            federation.tell(site)

    @property
    def target(self) -> int:
        return self._federation.job.training.updates * len(self._federation.sites)

    def on_status(self, site: KnownSite, status: Status, *, returned: bool) -> None:
        self.groups.on_status(site, status)
        self.orders.on_status(site, status, returned=returned)

    def advance(self, *, paused: bool) -> None:
        federation = self._federation
        while not self.ending:
            for site in federation.changed.values():
                self.groups.review_groups_of(site)
            self.groups.review()
            changed, federation.changed = federation.changed, {}
            for site in changed.values():
                self._matching.consider(site)
                self._sort(site)
            self.ending = self._find_ending()
            if self.ending:
                self._stop()
            elif not paused:
                self._matching.match()
            if not federation.changed:
                break
        if not paused and not (self.ending and self.ending.error):
            self.evaluation.advance(final=self.ending is not None)

    def _sort(self, site: KnownSite) -> None:
        able = site.may_train or site.offer is not None
        for names, belongs in (
            (self._able, able),
            (self._able_online, able and site.online),
            (self._spent, site.record.state == "spent"),
        ):
            (names.add if belongs else names.discard)(site.name)

    def _stop(self) -> None:
        if self.ending and not self.ending.error:
            self.groups.expire_all()
        for site in self._federation.sites.values():
            self.orders.cancel(site)

    def _find_ending(self) -> Ending | None:
        federation, record = self._federation, self.model.record
        if self.evaluation.record.stop or (
            not federation.job.private and record.updates >= self.target
        ):
            return Ending()
        patience_s = None if self.groups.moving else self._patience_s()
        if patience_s is None:
            self._stuck_s = math.inf
            return None
        self._stuck_s = min(self._stuck_s, federation.elapsed_s)
        left_s = max(self._stuck_s, record.landed_s) + patience_s - federation.elapsed_s
        if left_s > 0:
            federation.timers.set("stuck", self._host.now + left_s + 0.001, lambda: None)
            return None
        failed = any(site.record.state == "failed" for site in federation.sites.values())
        if failed and not (self._mostly_spent and record.version):
            return Ending(too_few_sites(federation))
        if not record.version:
            return Ending(
                FedqError(
                    "No group landed before the sites had left or spent their budgets.",
                    "timeline.jsonl says why each group expired.",
                )
            )
        return Ending()

    def _patience_s(self) -> float | None:
        """How long to wait for absent sites, if nothing more can land without them."""
        timing = self._federation.timing
        # An absent site never stops the job, but one that is only as late as usual is awaited.
        usual_s = min(max(timing.wait_s, 2 * self.model.record.longest_gap_s), timing.expire_s)
        if not self._matching.could_form(self._able):
            return usual_s if self.groups.open else 0.0
        if self._spent and not self._matching.could_form(self._able_online):
            return usual_s if self._mostly_spent else timing.expire_s
        return None

    @property
    def _mostly_spent(self) -> bool:
        used = sum(site.record.sequence for site in self._federation.sites.values())
        return bool(self._spent) and 2 * used > self.target


def too_few_sites(federation: Federation) -> FedqError:
    gone = [f"{site.name} {site.record.state}" for site in federation.sites.values() if site.gone]
    return FedqError(
        f"Too few sites are left to form a group of {federation.job.groups.min_size}: "
        f"{', '.join(gone)}.",
        "The cause is in each site's own log. Put it right and run the job again: it resumes.",
    )
