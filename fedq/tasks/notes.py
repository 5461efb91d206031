"""What a site remembers about a data set from one job to the next."""

from collections.abc import Callable
from typing import Generic, TypeVar

import msgspec

from fedq.tasks.schema import FORMAT, check_format

T = TypeVar("T")


class _Stored(msgspec.Struct):
    format: int
    entries: msgspec.Raw


class Note(Generic[T]):
    """A stored mapping from names to `kind`."""

    def __init__(self, recall: Callable[[str], bytes | None], name: str, kind: type[T]) -> None:
        self._name = f"table/{name}"
        self.entries: dict[str, T] = {}
        if stored := recall(self._name):
            note = msgspec.msgpack.decode(stored, type=_Stored)
            check_format(note.format, "This site's record of earlier jobs")
            self.entries = msgspec.msgpack.decode(note.entries, type=dict[str, kind])  # type: ignore[valid-type]

    def adding(self, entries: dict[str, T]) -> dict[str, bytes]:
        """The notes to store; none if they would change nothing."""
        merged = self.entries | entries
        if merged == self.entries:
            return {}
        return {self._name: msgspec.msgpack.encode({"format": FORMAT, "entries": merged})}
