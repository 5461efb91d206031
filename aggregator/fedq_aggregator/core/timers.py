"""Deadlines, at a cost that does not grow with the number of sites."""

import heapq
import math
from collections.abc import Callable


class Timers:
    """A callback may come early, so each checks what is really due and sets its next time."""

    def __init__(self) -> None:
        self._due: dict[str, tuple[float, Callable[[], None]]] = {}
        self._heap: list[tuple[float, str]] = []

    @property
    def next_s(self) -> float:
        return self._heap[0][0] if self._heap else math.inf

    def set(self, name: str, at_s: float, callback: Callable[[], None]) -> None:
        if at_s >= (self._due[name][0] if name in self._due else math.inf):
            return
        self._due[name] = at_s, callback
        heapq.heappush(self._heap, (at_s, name))
        if len(self._heap) > 2 * len(self._due) + 64:
            self._heap = sorted((at_s, name) for name, (at_s, _) in self._due.items())

    def cancel(self, name: str) -> None:
        self._due.pop(name, None)

    def fire(self, now: float) -> None:
        while self._heap and self._heap[0][0] <= now:
            at_s, name = heapq.heappop(self._heap)
            if name in self._due and self._due[name][0] == at_s:
                self._due.pop(name)[1]()
