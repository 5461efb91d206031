"""Reading what a peer sent. Whatever does not fit is `Rejected`."""

from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from fedq.errors import Rejected
from fedq.gwas.variants import MAX_VARIANTS, Mask


class Message(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self, order="deterministic")


def array(raw: bytes | memoryview, dtype: str, size: int | None = None) -> NDArray[Any]:
    count, spare = divmod(len(raw), np.dtype(dtype).itemsize)
    if spare or count > 10 * MAX_VARIANTS or size not in (None, count):
        raise Rejected("malformed")
    return np.frombuffer(raw, dtype)


def pack_bits(mask: Mask) -> bytes:
    return np.packbits(mask).tobytes()


def unpack_bits(raw: bytes, size: int) -> Mask:
    return np.unpackbits(array(raw, "u1", (size + 7) // 8), count=size).view(bool)
