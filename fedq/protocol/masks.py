"""Pairwise masks, and the sums in which they cancel.

An upload is a row of segments, each of integers of one width, and ends in check words. Members
`a < b` share a seed; `a` adds its AES-256-CTR stream and `b` subtracts it. No such seed ever
leaves a site, so only the sum of every member's upload means anything.

The check words are the total of a member's plain words, and a one. Both are linear, so a sum
with a mask left over, or a chunk missing or added twice anywhere, does not open.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from nacl.bindings import crypto_scalarmult_base

from fedq.protocol.identity import agree, digest
from fedq.protocol.node import Array

# Work is done a piece at a time, while the piece is in cache.
PIECE_BYTES = 256 << 10
_ZEROS = memoryview(bytes(PIECE_BYTES))
_CHECK_WORDS = 4

# Writes a segment's plain words, from the given index on, into the given array.
Fill = Callable[[int, Array], None]


def public_key(secret: bytes) -> bytes:
    return crypto_scalarmult_base(secret)


@dataclass(frozen=True, repr=False)
class Mask:
    seed: bytes
    subtract: bool = False


def pairwise_masks(me: str, secret: bytes, keys: Mapping[str, bytes], ticket: bytes) -> list[Mask]:
    masks = []
    for peer in sorted(keys.keys() - {me}):
        # With names and keys in the KDF, a copied public key does not give a copied mask.
        first, second = sorted((me, peer))
        parts = ticket, first.encode(), second.encode(), keys[first], keys[second]
        masks.append(Mask(digest("mask", *parts, key=agree(secret, keys[peer])), me == second))
    return masks


@dataclass(frozen=True)
class Segment:
    dtype: np.dtype[np.signedinteger]
    count: int
    start: int
    stop: int  # Padded to a whole cipher block.


class Frame:
    """Where each segment, given as (bits, count), lies in an upload."""

    def __init__(self, *segments: tuple[int, int]) -> None:
        self.segments: list[Segment] = []
        self.size = 0
        for bits, count in (*segments, (32, _CHECK_WORDS)):
            start, self.size = self.size, self.size + -(-count * bits // 128) * 16
            self.segments.append(Segment(np.dtype(f"<i{bits // 8}"), count, start, self.size))

    def pieces(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """Cut a span of bytes into (segment number, start, stop)."""
        for number, segment in enumerate(self.segments):
            end = min(stop, segment.stop)
            for at in range(max(start, segment.start), end, PIECE_BYTES):
                yield number, at, min(at + PIECE_BYTES, end)


class _Streams:
    def __init__(self, masks: Sequence[Mask], size: int) -> None:
        self._streams = [
            (
                Cipher(algorithms.AES(mask.seed), modes.CTR(bytes(16))).encryptor(),
                np.subtract if mask.subtract else np.add,
            )
            for mask in masks
        ]
        self._buffer = np.empty(min(size, PIECE_BYTES) + 16, np.uint8)
        self._position = 0

    def apply(self, offset: int, words: Array) -> None:
        mask = self._buffer[: words.nbytes].view(words.dtype)
        for cipher, combine in self._streams:
            if offset != self._position:
                cipher.reset_nonce((offset // 16).to_bytes(16, "big"))
            cipher.update_into(_ZEROS[: words.nbytes], self._buffer.data)
            combine(words, mask, out=words)
        self._position = offset + words.nbytes


class KeyedEntropy:
    """Random bytes that follow from a secret seed, for runs that must replay."""

    def __init__(self, seed: bytes) -> None:
        self._cipher = Cipher(algorithms.AES(seed), modes.CTR(bytes(16))).encryptor()

    def __call__(self, count: int) -> bytes:
        return self._cipher.update(bytes(count))


def _total(words: Array) -> int:
    return int(np.add.reduce(words, dtype=np.int64 if words.itemsize == 8 else np.int32))


class MaskedUpload:
    """Makes any span of an upload on demand. The same span always has the same bytes."""

    def __init__(self, frame: Frame, fills: Sequence[Fill], masks: Sequence[Mask]) -> None:
        self.size = frame.size
        self._frame = frame
        self._fills = fills  # With a bound method here, only the collector could free the values.
        self._streams = _Streams(masks, frame.size)
        self._total = self._totalled_to = 0

    def read(self, start: int, stop: int) -> memoryview:
        chunk = np.empty(stop - start, np.uint8)
        for number, first, last in self._frame.pieces(start, stop):
            words = self._plain(number, first, chunk[first - start : last - start])
            self._streams.apply(first, words)
        return chunk.data

    def _plain(self, number: int, offset: int, space: Array) -> Array:
        segment = self._frame.segments[number]
        words = space.view(segment.dtype)
        index = (offset - segment.start) // words.itemsize
        words[segment.count - index :] = 0
        fill = self._fills[number] if number < len(self._fills) else self._fill_check
        fill(index, words[: segment.count - index])
        if offset == self._totalled_to and segment is not self._frame.segments[-1]:
            self._total += _total(words)
            self._totalled_to += words.nbytes
        return words

    def _fill_check(self, _index: int, words: Array) -> None:
        # After a restart, the chunks that were sent before it have yet to be counted.
        check_start = self._frame.segments[-1].start
        for number, first, last in self._frame.pieces(self._totalled_to, check_start):
            self._plain(number, first, np.empty(last - first, np.uint8))
        words.view("<u4")[:] = (self._total % 2**32, 1, 0, 0)


class MaskedSum:
    def __init__(self, frame: Frame, content: Array | None = None) -> None:
        self._frame = frame
        self.content = np.zeros(frame.size, np.uint8) if content is None else content

    def add(self, offset: int, chunk: memoryview) -> None:
        for number, first, last in self._frame.pieces(offset, offset + len(chunk)):
            words = self._words(number, first, last)
            words += np.frombuffer(chunk[first - offset : last - offset], words.dtype)

    def remove(self, self_masks: Sequence[bytes]) -> None:
        streams = _Streams([Mask(seed, subtract=True) for seed in self_masks], self._frame.size)
        for number, first, last in self._frame.pieces(0, self._frame.size):
            streams.apply(first, self._words(number, first, last))

    def open(self, members: int) -> list[Array] | None:
        """Each segment's plain sum, or None if the masks did not cancel."""
        *sums, check = (
            self._words(number, segment.start, segment.stop)[: segment.count]
            for number, segment in enumerate(self._frame.segments)
        )
        expected = [sum(map(_total, sums)) % 2**32, members, 0, 0]
        return sums if check.view("<u4").tolist() == expected else None

    def _words(self, number: int, first: int, last: int) -> Array:
        return self.content[first:last].view(self._frame.segments[number].dtype)
