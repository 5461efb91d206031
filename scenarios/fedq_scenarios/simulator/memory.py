"""A disk that lives in memory."""

from collections import defaultdict

import numpy as np

from fedq.protocol.node import Array, Commit


class MemoryStore:
    def __init__(self) -> None:
        self.facts: dict[str, bytes | Array] = {}
        self.logs: defaultdict[str, list[bytes]] = defaultdict(list)

    def keys(self, prefix: str) -> list[str]:
        return sorted(key for key in self.facts if key.startswith(prefix))

    def record(self, key: str) -> bytes | None:
        value = self.facts.get(key)
        return value if isinstance(value, bytes) else None

    def array(self, key: str) -> Array | None:
        value = self.facts.get(key)
        return value.copy() if isinstance(value, np.ndarray) else None

    def commit(self, commit: Commit) -> None:
        for key, value in commit.writes.items():
            if value is None:
                self.facts.pop(key, None)
            else:
                self.facts[key] = value if isinstance(value, bytes) else value.copy()
        for log, line in commit.lines:
            self.logs[log].append(line)

    def damage(self) -> None:
        """As a real store reports arrays whose files no longer match their hashes."""
        self.facts = {key: value for key, value in self.facts.items() if isinstance(value, bytes)}
