"""Who trains next, and who is summed with whom, in open groups."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from functools import partial

from fedq.job import MAX_GROUP_SITES
from fedq_aggregator.core.federation import Federation, KnownSite
from fedq_aggregator.core.groups import Groups
from fedq_aggregator.core.model import GlobalModel
from fedq_aggregator.core.orders import Orders

# Each member checks, and makes a mask for, every other, and any one can stall them all. So when
# many sites are ready at once they make several groups.
_AMPLE_SITES = 8
# At 8 bits each member has 1/size of 127 levels.
_MAX_BYTE_GROUP_SITES = 6
# Under differential privacy, how many updates a site may be ahead and still lead a group.
_PACE_SLACK = 1


class Pool(dict[str, KnownSite]):
    """Sites in the order in which they came, with how many updates each had spent by then."""

    def __init__(self) -> None:
        self._spent: dict[str, int] = {}
        self._tally: Counter[int] = Counter()

    @property
    def least_spent(self) -> float:
        return min(self._tally, default=math.inf)

    def add(self, site: KnownSite) -> None:
        if self._spent.get(site.name) != (spent := site.updates_spent):
            self.discard(site)
            self[site.name], self._spent[site.name] = site, spent
            self._tally[spent] += 1

    def discard(self, site: KnownSite) -> None:
        if self.pop(site.name, None):
            self._tally[spent := self._spent.pop(site.name)] -= 1
            if not self._tally[spent]:
                del self._tally[spent]


class Matching(ABC):
    def __init__(
        self, federation: Federation, model: GlobalModel, groups: Groups, orders: Orders
    ) -> None:
        self.federation, self.model, self.groups, self.orders = federation, model, groups, orders
        self.min_size = federation.job.groups.min_size

    @abstractmethod
    def consider(self, site: KnownSite) -> None:
        """Something about this site has changed."""

    @abstractmethod
    def match(self) -> None: ...

    @abstractmethod
    def could_form(self, names: set[str]) -> bool:
        """Whether these sites could ever make a group."""

    @staticmethod
    def is_working(site: KnownSite) -> bool:
        return site.order is not None or bool(site.status and site.status.training)

    @staticmethod
    def takes_orders(site: KnownSite) -> bool:
        return site.online and site.status is not None and site.record.state == "joined"


class OpenMatching(Matching):
    def __init__(
        self, federation: Federation, model: GlobalModel, groups: Groups, orders: Orders
    ) -> None:
        super().__init__(federation, model, groups, orders)
        self._max_size = min(max(_AMPLE_SITES, 2 * self.min_size), MAX_GROUP_SITES)
        if federation.job.groups.bits == 8:
            self._max_size = max(_MAX_BYTE_GROUP_SITES, self.min_size)
        # Online sites, by what they are doing: `_held` by an open group, `_idle` for a version.
        self._ready, self._working, self._held, self._idle = Pool(), Pool(), Pool(), Pool()
        self._ready_offline = Pool()
        self._pool_of: dict[str, Pool | None] = {}

    def consider(self, site: KnownSite) -> None:
        before, pool = self._pool_of.get(site.name), self._pool_for(site)
        self._pool_of[site.name] = pool
        if before is not None and before is not pool:
            before.discard(site)
        if pool is not None:
            pool.add(site)

    def could_form(self, names: set[str]) -> bool:
        return len(names) >= self.min_size

    def match(self) -> None:
        while self._form_group():
            pass
        # A site waits for a version newer than its last base, but never for an absent site.
        news_coming = self.groups.moving or len(self._ready) + len(self._working) >= self.min_size
        for site in list(self._idle.values()):
            if not news_coming or site.record.base_version < self.model.record.version:
                self.orders.give(site, self.model.snapshot)
                self.consider(site)

    def _pool_for(self, site: KnownSite) -> Pool | None:
        federation = self.federation
        if site.offer:
            return self._ready if site.online else self._ready_offline
        if not site.online or not site.may_train or not site.in_job:
            return None
        if site.record.state == "awaiting_approval":
            return None
        if self.is_working(site) or not self.takes_orders(site):
            # Nobody waits for ever on a trainer that hangs.
            left_s = site.ordered_s + federation.timing.expire_s - federation.elapsed_s
            if left_s <= 0:
                return None
            due_s = federation.host.now + left_s + 0.001
            federation.timers.set(f"order/{site.name}", due_s, partial(federation.touch, site))
            return self._working
        return self._held if self.groups.holds_up(site) else self._idle

    def _form_group(self) -> bool:
        if not self._ready or (least := self._ready.least_spent) > self._pace(least):
            return False
        candidates = self._without_suspect(list(self._ready.values()))
        if len(candidates) < self.min_size:
            online = len(candidates) + len(self._held) + len(self._idle)
            if not candidates or self._working or online >= self.min_size:
                return False
            candidates += self._ready_offline.values()
        for roster in reversed(self.federation.setup.rosters):
            agreed = [
                site
                for site in candidates
                if site.offer and roster.hash in site.offer.rosters
                if roster.sites.get(site.name) == site.key
            ]
            if len(agreed) >= self.min_size and (sites := self._choose(agreed)):
                self.groups.form(sites, roster.hash)
                for site in sites:
                    self.consider(site)
                return True
        return False

    def _without_suspect(self, ready: list[KnownSite]) -> list[KnownSite]:
        """Masks hide who spoils a sum, so leave out the likeliest while the others can go on."""
        if not any(site.spoiled for site in ready):
            return ready
        online = [*ready, *self._working.values(), *self._held.values(), *self._idle.values()]
        suspect = max(online, key=lambda site: (site.spoiled, site.name))
        return [site for site in ready if site is not suspect or len(online) <= self.min_size]

    def _pace(self, least_ready: float) -> float:
        """Budgets are paced: a site that has spent more than this only fills another's group."""
        if not self.federation.job.private:
            return math.inf
        return min(least_ready, self._working.least_spent, self._held.least_spent) + _PACE_SLACK

    def _choose(self, candidates: list[KnownSite]) -> list[KnownSite]:
        pace = math.inf
        if self.federation.job.private:
            candidates.sort(key=lambda site: (not site.online, site.updates_spent))
            pace = self._pace(candidates[0].updates_spent)
        leaders = sum(site.online and site.updates_spent <= pace for site in candidates)
        if not leaders:
            return []
        even_size = math.ceil(leaders / math.ceil(leaders / self._max_size))
        return candidates[: max(even_size, self.min_size)]
