"""Events that wait while the node's commit is being written."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator

from fedq.protocol.node import Event, Received
from fedq.protocol.transfer import MAX_WINDOW_BYTES

# No honest peer has this much in flight. Past it, only the topic that floods loses messages.
TOPIC_BYTES, ALL_BYTES = 2 * MAX_WINDOW_BYTES, 16 * MAX_WINDOW_BYTES
_MESSAGE_COST_BYTES = 1024


class Inbox:
    def __init__(self) -> None:
        self.overflowed = 0
        self._events: deque[Event] = deque()
        self._bytes: Counter[str] = Counter()
        self._all_bytes = 0

    def __len__(self) -> int:
        return len(self._events)

    def put(self, events: Iterable[Event]) -> None:
        for event in events:
            if isinstance(event, Received):
                cost = len(event.payload) + len(event.topic) + _MESSAGE_COST_BYTES
                if self._bytes[event.topic] + cost > TOPIC_BYTES or self._all_bytes > ALL_BYTES:
                    self.overflowed += 1
                    continue
                self._bytes[event.topic] += cost
                self._all_bytes += cost
            self._events.append(event)

    def take(self) -> Iterator[Event]:
        """One by one, so that each is freed as soon as it has been handled."""
        self._bytes.clear()
        self._all_bytes = 0
        while self._events:
            yield self._events.popleft()
