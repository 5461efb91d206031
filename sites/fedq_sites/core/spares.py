"""Model-sized buffers, used again: clearing new ones took a sixth of a large update's time."""

import weakref
from collections import deque

import numpy as np

from fedq.protocol.node import Array

# The C library already reuses anything smaller.
_LEAST_BYTES = 8 << 20


class Spares:
    def __init__(self) -> None:
        self._free: deque[Array] = deque(maxlen=2)

    def take(self, size: int) -> Array:
        """Uninitialised bytes. They come back once nothing refers to them, or to a view of them."""
        if size < _LEAST_BYTES:
            return np.empty(size, np.uint8)
        spare = self._free.pop() if self._free else None
        if spare is None or spare.size != size:
            spare = np.empty(size, np.uint8)
        # Through a memoryview, so that views keep `lent` alive and not only `spare`.
        lent = np.frombuffer(spare.data, np.uint8)
        weakref.finalize(lent, self._free.append, spare)
        return lent
