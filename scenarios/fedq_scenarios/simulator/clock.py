"""Virtual time."""

import heapq
from collections.abc import Callable
from itertools import count
from typing import Any


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._agenda: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._order = count()

    def at(self, time_s: float, action: Callable[..., None], *arguments: Any) -> None:
        heapq.heappush(self._agenda, (max(time_s, self.now), next(self._order), action, arguments))

    def run(self, until_s: float, stop: Callable[[], object]) -> None:
        while not stop():
            if not self._agenda or self._agenda[0][0] > until_s:
                self.now = until_s
                return
            self.now, _, action, arguments = heapq.heappop(self._agenda)
            action(*arguments)
