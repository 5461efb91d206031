"""One simulated process: a node, its disk, its one worker and its link."""

import math
import random
from collections import deque
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

from fedq.errors import BrokenInvariantError
from fedq.protocol.masks import KeyedEntropy
from fedq.protocol.node import Commit, Effects, Event, Host, Node, Packet, Work
from fedq_scenarios.scenario import Faults, SiteSpec
from fedq_scenarios.simulator.clock import Clock
from fedq_scenarios.simulator.memory import MemoryStore
from fedq_scenarios.simulator.network import Network, Port

N = TypeVar("N", bound=Node)
_MOST_STEPS_IN_AN_INSTANT = 100_000


class Observer(Protocol):
    def on_step(self, party: str, event: Event | None, effects: Effects) -> None: ...

    def on_commit(self, party: str, commit: Commit) -> None:
        """Just before it is stored."""

    def on_packet(self, party: str, packet: Packet) -> None: ...

    def on_crash(self, party: str) -> None: ...


def training_time_s(train_s: float, chance: random.Random) -> float:
    return train_s * chance.uniform(0.9, 1.1)


class Process(Generic[N]):
    def __init__(
        self,
        name: str,
        spec: SiteSpec,
        build: Callable[[Host], N],
        clock: Clock,
        network: Network,
        faults: Faults,
        chance: random.Random,
        observer: Observer,
    ) -> None:
        self.name, self.store = name, MemoryStore()
        self.node: N | None = None
        self.port = Port(name, spec.latency_s, spec.bytes_per_s, self._step, self._will)
        network.ports[name] = self.port
        self._build, self._clock, self._network, self._observer = build, clock, network, observer
        self._train_s, self._faults, self._chance = spec.train_s, faults, chance
        self._work: deque[Work] = deque()
        self._wake_s, self._stepped_s, self._steps = math.inf, 0.0, 0
        self._life = 0

    def start(self) -> None:
        self.kill()
        self.node = self.fresh_node()
        self._network.start(self.port)
        self._step(None)

    def fresh_node(self) -> N:
        entropy = KeyedEntropy(self._chance.randbytes(32))
        return self._build(Host(self.store, entropy, self._clock.now))

    def kill(self) -> None:
        self.node, self._wake_s = None, math.inf
        self._life += 1
        self._work.clear()
        self._network.stop(self.port)

    def _will(self) -> Packet | None:
        return self.node.will() if self.node else None

    def _step(self, event: Event | None) -> None:
        node, now, life = self.node, self._clock.now, self._life
        if node is None or node.ending:
            return
        self._steps, self._stepped_s = self._steps + 1 if now == self._stepped_s else 0, now
        if self._steps > _MOST_STEPS_IN_AN_INSTANT:
            raise BrokenInvariantError(f"{self.name} is spinning while no time passes")
        if event:
            node.handle(now, event)
        effects = node.poll(now)
        self._observer.on_step(self.name, event, effects)
        if effects.commit and not self._commit(effects.commit):
            return
        for packet in effects.packets:
            self._observer.on_packet(self.name, packet)
            if life != self._life:
                return
            self._network.send(self.port, packet)
        for work in effects.work:
            self._work.append(work)
            if len(self._work) == 1:
                self._begin_work()
        if effects.wake_s < self._wake_s:
            self._wake_s = effects.wake_s
            self._clock.at(effects.wake_s, self._wake, life, effects.wake_s)

    def _commit(self, commit: Commit) -> bool:
        """Whether the process lives through it. It may die just before, or just after."""
        faults = self._faults
        doomed = self._clock.now < faults.until_s and faults.crash > self._chance.random()
        if not doomed or self._chance.random() < 0.5:
            self._observer.on_commit(self.name, commit)
            self.store.commit(commit)
        if doomed:
            self.kill()
            self._observer.on_crash(self.name)
            restart_s = self._clock.now + 2 * faults.restart_s * self._chance.random()
            self._clock.at(restart_s, self._revive, self._life)
        return not doomed

    def _revive(self, life: int) -> None:
        if life == self._life:
            self.start()

    def _wake(self, life: int, due_s: float) -> None:
        if (life, due_s) == (self._life, self._wake_s):
            self._wake_s = math.inf
            self._step(None)

    def _begin_work(self) -> None:
        slow = self._work[0].kind == "training"
        duration_s = training_time_s(self._train_s, self._chance) if slow else self._train_s / 100
        self._clock.at(self._clock.now + duration_s, self._end_work, self._life)

    def _end_work(self, life: int) -> None:
        if life == self._life:
            finished = self._work.popleft().run()
            if self._work:
                self._begin_work()
            self._step(finished)
