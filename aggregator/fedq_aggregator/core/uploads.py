"""Adding up one ticket's masked uploads as their chunks arrive."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from fedq.protocol.masks import Frame, MaskedSum
from fedq.protocol.messages import stream_name
from fedq.protocol.node import Array
from fedq.protocol.transfer import Sink
from fedq_aggregator.core.federation import Federation

_CHECKPOINT_BYTES_PER_S = 20e6


class Uploads:
    """Sites can always upload again, so a sum is stored only when it is slow to complete."""

    def __init__(
        self,
        federation: Federation,
        ticket: bytes,
        frame: Frame,
        sites: Sequence[str],
        on_upload: Callable[[], None],
    ) -> None:
        self._federation, self._host = federation, federation.host
        self._stream = self._key = stream_name("upload", ticket)
        self._patience_s = federation.timing.stall_s + frame.size / _CHECKPOINT_BYTES_PER_S
        self._on_upload = on_upload
        self.progress_s = self._host.now
        offsets = self._host.get(self._key, dict[str, int])
        content = self._host.array(self._key + "/sum") if offsets else None
        self._stored, self._checkpoint_s = offsets is not None, -math.inf
        self.sum = MaskedSum(frame, content)
        self._sinks = {
            name: Sink(frame.size, self._add, partial(self._done, name)) for name in sites
        }
        for name, sink in self._sinks.items():
            sink.offset = offsets[name] if offsets and content is not None else 0
            if sink.offset < sink.size and name in federation.sites:
                federation.sites[name].link.expect(self._stream, sink)

    @property
    def missing(self) -> list[str]:
        return [name for name, sink in self._sinks.items() if sink.offset < sink.size]

    def begun(self, name: str) -> bool:
        return self._sinks[name].offset > 0

    def unmask(self, self_masks: Sequence[bytes]) -> list[Array] | None:
        """In place, as a sum can be large. So no checkpoint may be taken of it from now on."""
        self._federation.timers.cancel(self._key)
        if self._checkpoint_s == self._host.now:
            self._host.put(self._key, None)  # Not committed yet.
        self.sum.remove(self_masks)
        return self.sum.open(len(self_masks))

    def close(self) -> None:
        self._federation.timers.cancel(self._key)
        for name in self.missing:
            if member := self._federation.sites.get(name):
                member.link.forget(self._stream)
        self._sinks.clear()  # They point back here, which would keep the sum in memory.
        if self._stored:
            self._host.put(self._key, None)
            self._host.put(self._key + "/sum", None)

    def _add(self, offset: int, chunk: memoryview) -> None:
        self.sum.add(offset, chunk)
        self.progress_s = self._host.now
        self._federation.timers.set(self._key, self._host.now + self._patience_s, self._checkpoint)

    def _done(self, name: str) -> None:
        self._federation.touch(self._federation.sites[name])
        self._on_upload()

    def _checkpoint(self) -> None:
        # Committed at once, before another chunk can set the sum and its offsets apart.
        self._stored, self._checkpoint_s = True, self._host.now
        self._host.put(self._key, {name: sink.offset for name, sink in self._sinks.items()})
        self._host.put(self._key + "/sum", self.sum.content)
        self._host.flush()
