"""A model as one flat vector: parameters first, then statistics."""

import math
from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate
from typing import Annotated, Any

import msgspec
import numpy as np

from fedq.contract import MAX_TRANSFER_BYTES, Weights
from fedq.errors import FedqError
from fedq.protocol.node import Array

MAX_TENSORS = 10_000
MAX_MAGNITUDE = 1e30
# Below this a model is downloaded exactly, whatever `groups.bits` says.
_SMALL_MODEL = 1024
_SCALE_BLOCK = 64
_DtypeName = Annotated[str, msgspec.Meta(pattern=r"^(bool|u?int(8|16|32|64)|float(16|32|64))\Z")]


class Tensor(msgspec.Struct, frozen=True, array_like=True):
    name: str
    shape: tuple[Annotated[int, msgspec.Meta(ge=0)], ...]
    dtype: _DtypeName
    statistic: bool


class Layout(msgspec.Struct, frozen=True, dict=True):
    tensors: Annotated[tuple[Tensor, ...], msgspec.Meta(min_length=1, max_length=MAX_TENSORS)]
    # Whether the vector is float64, as for float64 tensors and for large integers.
    wide: bool

    @classmethod
    def of(cls, weights: Weights, statistics: frozenset[str] = frozenset()) -> "Layout":
        tensors = [
            Tensor(
                name, value.shape, value.dtype.name, name in statistics or value.dtype.kind != "f"
            )
            for name, value in weights.items()
        ]
        integers = {name: peak(w) for name, w in weights.items() if w.dtype.kind in "iu"}
        if huge := [name for name, largest in integers.items() if largest >= 2**53]:
            raise FedqError(
                f"{huge[0]} holds integers of 2^53 or more, which cannot be carried exactly.",
                "Keep it in the trainer, and out of the model's tensors.",
            )
        wide = max(integers.values(), default=0) >= 2**24
        wide |= any(tensor.dtype == "float64" for tensor in tensors)
        layout = cls(tuple(sorted(tensors, key=lambda tensor: tensor.statistic)), wide)
        if not 0 < len(tensors) <= MAX_TENSORS or not 0 < layout.nbytes <= MAX_TRANSFER_BYTES:
            raise FedqError(
                f"The model has {len(tensors):,} tensors and {layout.nbytes:,} bytes; it needs "
                f"1 to {MAX_TENSORS:,} tensors and 1 byte to {MAX_TRANSFER_BYTES >> 30} GiB."
            )
        return layout

    @cached_property
    def spans(self) -> list[slice]:
        stops = list(accumulate(math.prod(tensor.shape) for tensor in self.tensors))
        return [slice(start, stop) for start, stop in zip([0, *stops], stops, strict=False)]

    @cached_property
    def size(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.tensors)

    @cached_property
    def parameters(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.tensors if not tensor.statistic)

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype("<f8" if self.wide else "<f4")

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def flatten(self, weights: Weights) -> Array:
        parts = [np.ravel(weights[tensor.name]) for tensor in self.tensors]
        return np.concatenate(parts, dtype=self.dtype, casting="unsafe")

    def split(self, flat: Array, *, copy: bool = True) -> Weights:
        weights = {}
        for tensor, span in zip(self.tensors, self.spans, strict=True):
            values = flat[span] if tensor.dtype.startswith("float") else np.rint(flat[span])
            weights[tensor.name] = values.astype(tensor.dtype, copy=copy).reshape(tensor.shape)
        return weights

    def peaks(self, flat: Array) -> list[float]:
        """Each tensor's largest magnitude; NaN if it holds one."""
        return [peak(flat[span]) for span in self.spans]

    def unusable(self, peaks: list[float]) -> list[str]:
        """The tensors that are not finite, or nearly so."""
        return [t.name for t, p in zip(self.tensors, peaks, strict=True) if not p <= MAX_MAGNITUDE]

    def pack(self, flat: Array, bits: int) -> Array:
        """The bytes that a site downloads. Narrow parameters have a scale for each small block."""
        if bits == 32 or self.parameters < _SMALL_MODEL:
            return flat.view(np.uint8)
        blocks = np.zeros((-(-self.parameters // _SCALE_BLOCK), _SCALE_BLOCK), np.float32)
        blocks.reshape(-1)[: self.parameters] = flat[: self.parameters]
        units = (np.abs(blocks).max(axis=1) / (2 ** (bits - 1) - 1)).clip(1e-30).astype("<f4")
        words = np.rint(blocks / units[:, None]).astype(f"<i{bits // 8}").reshape(-1)
        parts = flat[self.parameters :], units, words
        return np.concatenate([part.view(np.uint8) for part in parts])

    def unpack(self, packed: Array, bits: int) -> Array:
        if bits == 32 or self.parameters < _SMALL_MODEL:
            return packed.view(self.dtype).reshape(self.size)
        units_start = (self.size - self.parameters) * self.dtype.itemsize
        words_start = units_start + 4 * -(-self.parameters // _SCALE_BLOCK)
        units = packed[units_start:words_start].view("<f4")
        blocks = packed[words_start:].view(f"<i{bits // 8}").reshape(len(units), _SCALE_BLOCK)
        parameters = (blocks * units[:, None]).reshape(-1)[: self.parameters]
        return np.concatenate([parameters, packed[:units_start].view(self.dtype)], dtype=self.dtype)


class Setup(msgspec.Struct, frozen=True):
    """What a site needs before it can train."""

    layout: Layout
    preparation: bytes


def peak(values: Array) -> float:
    return max(float(values.max()), -float(values.min())) if values.size else 0.0


def pieces(span: slice, length: int = 1 << 16) -> Iterator[slice]:
    """Cut a span so that a chain of operations on one piece stays in cache."""
    return (slice(at, min(at + length, span.stop)) for at in range(span.start, span.stop, length))
