"""What fedq is compared with: the same sites, links and training, under other protocols.

They are favoured: no masks or handshakes, and a server that knows at once who is online.
"""

import heapq
import math
import random
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fedq.protocol.node import Array
from fedq_scenarios.scenario import SiteSpec
from fedq_scenarios.schedule.windows import Window
from fedq_scenarios.simulator.process import training_time_s

Versions = Iterator[tuple[float, Array]]


@dataclass
class Site:
    spec: SiteSpec
    samples: int
    fit: Callable[[Array], Array]
    windows: Sequence[Window]
    model_bytes: int
    chance: random.Random

    @property
    def transfer_s(self) -> float:
        return self.spec.latency_s + self.model_bytes / self.spec.bytes_per_s

    def next_online_s(self, time_s: float) -> float:
        at = bisect_right(self.windows, time_s, key=lambda window: window[1])
        return max(self.windows[at][0], time_s) if at < len(self.windows) else math.inf

    def returns_s(self, downloads_s: float) -> float:
        """It trains while offline, and its transfers resume."""
        trained_s = self._transferred_s(downloads_s) + training_time_s(
            self.spec.train_s, self.chance
        )
        return self._transferred_s(trained_s)

    def _transferred_s(self, time_s: float) -> float:
        left_s = self.transfer_s
        first = bisect_right(self.windows, time_s, key=lambda window: window[1])
        for at in range(first, len(self.windows)):
            start, stop = max(self.windows[at][0], time_s), self.windows[at][1]
            if start + left_s <= stop:
                return start + left_s
            left_s -= stop - start
        return math.inf


def averaged(sites: Sequence[Site], model: Array) -> Array:
    fits = [site.fit(model) for site in sites]
    mean: Array = np.average(fits, axis=0, weights=[site.samples for site in sites])
    return mean.astype(model.dtype)


def wait_for_all(sites: Sequence[Site], model: Array, time_s: float) -> Versions:
    while (time_s := max(site.returns_s(time_s) for site in sites)) < math.inf:
        yield time_s, (model := averaged(sites, model))


def with_deadline(
    sites: Sequence[Site], model: Array, time_s: float, deadline_s: float, least: int
) -> Versions:
    """A round takes those online at its start, and ends when all are in or at the deadline."""
    while time_s < math.inf:
        online = [site for site in sites if site.next_online_s(time_s) == time_s]
        if len(online) < least:
            later = (at_s for site in sites if (at_s := site.next_online_s(time_s)) > time_s)
            time_s = min(later, default=math.inf)
            continue
        returns = [site.returns_s(time_s) for site in online]
        time_s = min(max(returns), time_s + deadline_s)
        back = [site for site, at_s in zip(online, returns, strict=True) if at_s <= time_s]
        model = averaged(back, model) if len(back) >= least else model
        yield time_s, model


def fedbuff(sites: Sequence[Site], model: Array, time_s: float, size: int) -> Versions:
    """Nguyen et al. (2022): the mean of each `size` steps, each over √(1 + versions missed)."""
    version, buffer = 0, []
    # (when, whose, the version and model that it trains from; None before it has fetched them)
    agenda: list[tuple[float, int, tuple[int, Array] | None]]
    agenda = sorted((c.next_online_s(time_s), number, None) for number, c in enumerate(sites))
    while agenda[0][0] < math.inf:
        time_s, number, base = heapq.heappop(agenda)
        site = sites[number]
        if base:
            step = (site.fit(base[1]) - base[1]) / math.sqrt(1 + version - base[0])
            buffer.append((step, site.samples))
        if len(buffer) == size:
            steps, samples = zip(*buffer, strict=True)
            model = model + np.average(steps, axis=0, weights=samples).astype(model.dtype)
            version, buffer = version + 1, []
            yield time_s, model
        heapq.heappush(agenda, (site.returns_s(time_s), number, (version, model)))
