"""Fixed teams. A pod trains from one base, is always one group, and never runs ahead of it."""

from collections.abc import Sequence

from fedq.errors import FedqError
from fedq.job import MAX_GROUP_SITES, Job
from fedq.protocol.identity import Roster
from fedq_aggregator.core.federation import Federation, KnownSite
from fedq_aggregator.core.groups import Groups
from fedq_aggregator.core.matching import Matching
from fedq_aggregator.core.model import GlobalModel, Snapshot
from fedq_aggregator.core.orders import Orders

Pod = tuple[str, ...]


def check_pods(job: Job, roster: Roster) -> None:
    for pod in roster.pod_of.values() if job.in_pods else ():
        if not job.groups.min_size <= len(pod) <= MAX_GROUP_SITES:
            raise FedqError(
                f"The pod of {', '.join(pod)} has {len(pod)} sites; this job needs from "
                f"groups.min_size = {job.groups.min_size} to {MAX_GROUP_SITES}.",
                "Change the roster's pods, or groups.min_size.",
            )


class PodMatching(Matching):
    def __init__(
        self, federation: Federation, model: GlobalModel, groups: Groups, orders: Orders
    ) -> None:
        super().__init__(federation, model, groups, orders)
        self._pod_of = federation.setup.roster.pod_of
        self._changed: dict[Pod, None] = {}
        self._bases: dict[Pod, Snapshot] = {}
        self._forgetting: set[Pod] = set()

    def consider(self, member: KnownSite) -> None:
        self._changed[self._pod_of[member.name]] = None

    def could_form(self, names: set[str]) -> bool:
        return any(names.issuperset(self._pod_of[name]) for name in names)

    def match(self) -> None:
        changed, self._changed = self._changed, {}
        for pod in changed:
            members = [self.federation.sites[name] for name in pod]
            whole = all(site.in_job and (site.may_train or site.offer) for site in members)
            if whole and not any(member.groups for member in members):
                self._match(pod, members)

    def _match(self, pod: Pod, members: Sequence[KnownSite]) -> None:
        offers = [member.offer for member in members if member.offer]
        if len(offers) == len(members):
            if len({offer.footing for offer in offers}) == 1:
                return self._form(pod, members)
            # One of them lost its state, or the aggregator forgot the base that it had named.
            if len({offer.memory for offer in offers}) > 1:
                self._forgetting.add(pod)
            self._bases.pop(pod, None)
            for member in members:
                self.orders.discard_offer(member)
        for member in members:
            if self.takes_orders(member) and not member.offer and not self.is_working(member):
                base = self._bases.setdefault(pod, self.model.snapshot)
                self.orders.give(member, base, forget=pod in self._forgetting)
        return None

    def _form(self, pod: Pod, members: Sequence[KnownSite]) -> None:
        offers = [member.offer for member in members if member.offer]
        rosters = {roster.hash: roster for roster in self.federation.setup.rosters}
        # Each member holds the ticket to the pod in the roster that it has pinned.
        pinned = [rosters.get(offer.rosters[-1]) if offer.rosters else None for offer in offers]
        if all(roster and roster.pod_of.get(pod[0]) == pod for roster in pinned):
            for roster in reversed(rosters):
                if all(roster in offer.rosters for offer in offers):
                    self._bases.pop(pod, None)
                    self._forgetting.discard(pod)
                    return self.groups.form(members, roster)
        return None
