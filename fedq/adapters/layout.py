"""A custom model's tensors: their names, shapes and types, which all sites must share."""

import zlib
from collections.abc import Collection, Mapping
from typing import Literal, get_args

import msgspec
import numpy as np

from fedq.contract import MAX_DESCRIPTION_BYTES, Weights
from fedq.errors import FedqError

_MAX_LAYOUT_BYTES = 4 << 20
_MAX_NAMED = 5
_DType = Literal[
    "float16", "float32", "float64", "bool",
    "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
]  # fmt: skip


class Tensor(msgspec.Struct, frozen=True, array_like=True):
    dtype: _DType
    shape: tuple[int, ...]
    statistic: bool = False

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}{' (a statistic)' if self.statistic else ''}"


Layout = dict[str, Tensor]


def as_weights(given: object, source: str) -> Weights:
    """Checks what a trainer returned. `source` names the method in errors."""
    remedy = "Return a dict from names to NumPy arrays of floats, integers or booleans."
    if not isinstance(given, Mapping) or not given:
        what = "an empty dict" if isinstance(given, Mapping) else type(given).__name__
        raise FedqError(f"{source} returned {what}.", remedy)
    weights = {}
    for name, value in given.items():
        if not isinstance(name, str) or name in ("", "__metadata__"):
            raise FedqError(f"{source} returned a tensor whose name is not usable text.", remedy)
        weights[name] = np.asarray(value)
        if weights[name].dtype.name not in get_args(_DType):
            raise FedqError(f"{source} returned `{name}` as {weights[name].dtype.name}.", remedy)
    return weights


def layout_of(weights: Weights, statistics: Collection[str]) -> Layout:
    return {
        name: Tensor(array.dtype.name, array.shape, name in statistics)  # type: ignore[arg-type]
        for name, array in weights.items()
    }


def statistics_of(layout: Layout) -> frozenset[str]:
    return frozenset(name for name, tensor in layout.items() if tensor.statistic)


def differences(found: Layout, expected: Layout) -> str:
    """Empty if there are none."""
    faults = [f"`{name}` is missing" for name in expected if name not in found]
    for name, tensor in found.items():
        if name not in expected:
            faults.append(f"`{name}` is extra")
        elif tensor != expected[name]:
            faults.append(f"`{name}` is {tensor}, not {expected[name]}")
    more = f"; and {len(faults) - _MAX_NAMED} more" if len(faults) > _MAX_NAMED else ""
    return "; ".join(faults[:_MAX_NAMED]) + more


def pack(layout: Layout) -> bytes:
    plain = msgspec.msgpack.encode(layout, order="deterministic")
    packed = zlib.compress(plain)
    if len(plain) > _MAX_LAYOUT_BYTES or len(packed) > MAX_DESCRIPTION_BYTES:
        raise FedqError(
            f"The names and shapes of {len(layout)} tensors are over the limit of "
            f"{MAX_DESCRIPTION_BYTES >> 10} KiB, compressed.",
            "Join small tensors into larger ones.",
        )
    return packed


def unpack(packed: bytes) -> Layout:
    """A peer's layout; empty if it is malformed."""
    try:
        plain = zlib.decompressobj().decompress(packed, _MAX_LAYOUT_BYTES)
        return msgspec.msgpack.decode(plain, type=Layout)
    except (zlib.error, msgspec.DecodeError, UnicodeDecodeError):
        return {}
