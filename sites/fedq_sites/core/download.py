"""Fetching one announced parcel at a time."""

from collections.abc import Callable

from fedq.errors import Rejected
from fedq.protocol.link import Link
from fedq.protocol.messages import Parcel, content_hash
from fedq.protocol.node import Array
from fedq.protocol.transfer import Sink


class Download:
    def __init__(self, link: Link, on_arrival: Callable[[], None]) -> None:
        self.content: Array | None = None
        self._link = link
        self._on_arrival = on_arrival
        self._stream = ""
        self._parcel: Parcel | None = None

    def fetch(self, stream: str, parcel: Parcel) -> bool:
        """Whether this begins a transfer. Asking again for the same stream does not."""
        if (stream, parcel) == (self._stream, self._parcel):
            return False
        self.cancel()

        def arrived(content: Array) -> None:
            if content_hash(content) != parcel.hash:
                raise Rejected("wrong_content")
            self.content = content
            self._on_arrival()

        self._stream, self._parcel = stream, parcel
        self._link.expect(stream, Sink.collecting(parcel.size, arrived))
        return True

    def take(self) -> Array | None:
        content, self.content = self.content, None
        return content

    def cancel(self) -> None:
        self._link.forget(self._stream)
        self._stream, self.content = "", None
