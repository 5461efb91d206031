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
_PIECE = 1 << 16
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
        packed = np.empty(self._narrow_stops(bits)[-1], np.uint8)
        statistics, units, words = self._narrow_parts(packed, bits)
        statistics[:] = flat[self.parameters :]
        for rows in pieces(slice(0, len(units)), _PIECE // _SCALE_BLOCK):
            blocks = np.zeros(words[rows].shape, np.float32)
            values = flat[: self.parameters][rows.start * _SCALE_BLOCK :][: blocks.size]
            blocks.reshape(-1)[: values.size] = values
            # Magnitudes sort as their bits do, and NumPy is far quicker over short rows of those.
            peaks = np.abs(blocks).view(np.int32).max(axis=1).view(np.float32)
            units[rows] = (peaks / (2 ** (bits - 1) - 1)).clip(1e-30)
            blocks /= units[rows, None]
            words[rows] = np.rint(blocks, out=blocks)
        return packed

    def unpack(self, packed: Array, bits: int) -> Array:
        if bits == 32 or self.parameters < _SMALL_MODEL:
            return packed.view(self.dtype).reshape(self.size)
        statistics, units, words = self._narrow_parts(packed, bits)
        flat = np.empty(words.size + statistics.size, self.dtype)
        blocks = flat[: words.size].reshape(words.shape)
        for rows in pieces(slice(0, len(units)), _PIECE // _SCALE_BLOCK):
            np.multiply(words[rows].astype(np.float32), units[rows, None], out=blocks[rows])
        flat[self.parameters : self.size] = statistics
        return flat[: self.size]

    def _narrow_stops(self, bits: int) -> list[int]:
        blocks = -(-self.parameters // _SCALE_BLOCK)
        statistics_bytes = (self.size - self.parameters) * self.dtype.itemsize
        return list(accumulate([statistics_bytes, 4 * blocks, blocks * _SCALE_BLOCK * bits // 8]))

    def _narrow_parts(self, packed: Array, bits: int) -> tuple[Array, Array, Array]:
        """The statistics, each block's scale, and the blocks."""
        statistics, units, words = np.split(packed, self._narrow_stops(bits)[:-1])
        scales = units.view("<f4")
        blocks = words.view(f"<i{bits // 8}").reshape(len(scales), _SCALE_BLOCK)
        return statistics.view(self.dtype), scales, blocks


class Setup(msgspec.Struct, frozen=True):
    """What a site needs before it can train."""

    layout: Layout
    preparation: bytes


def peak(values: Array) -> float:
    return max(float(values.max()), -float(values.min())) if values.size else 0.0


def pieces(span: slice, length: int = _PIECE) -> Iterator[slice]:
    """Cut a span so that a chain of operations on one piece stays in cache."""
    return (slice(at, min(at + length, span.stop)) for at in range(span.start, span.stop, length))
