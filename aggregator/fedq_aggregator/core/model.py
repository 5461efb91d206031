"""The global model, and the aggregator's half of the update rule. See docs/protocol.md."""

from dataclasses import dataclass, field
from typing import NoReturn

import msgspec
import numpy as np

from fedq.errors import FedqError
from fedq.protocol import rule
from fedq.protocol.encoding import UNCHANGED, Grid
from fedq.protocol.layout import Layout, peak, pieces
from fedq.protocol.messages import Head, Parcel
from fedq.protocol.node import Array, Host
from fedq_aggregator.core.federation import Federation
from fedq_aggregator.core.ranges import Ranges

MOST_GAIN = 8.0
KEPT_VERSIONS = 10
_KEPT_BYTES = 1 << 30
# The gain looks at this many evenly spaced parameters: plenty for a cosine.
_GAIN_SAMPLE = 1 << 16
# Masses that should add up to a whole pass may fall a rounding error short.
_PASS_TOLERANCE = 1e-9


def version_key(version: int) -> str:
    return f"version/{version:012}"


class ModelRecord(msgspec.Struct):
    ranges: Ranges
    version: int = 0
    updates: int = 0
    clock: float = 0.0
    previous: bytes = b""
    gain: float = 1.0
    landed_s: float = 0.0
    longest_gap_s: float = 0.0  # Between two landings.
    kept: list[int] = []


@dataclass(frozen=True)
class Snapshot:
    """A version as sites download it. Its bytes never change."""

    head: Head
    packed: Array = field(repr=False)


class GlobalModel:
    def __init__(
        self, federation: Federation, layout: Layout, initial: Array | None = None
    ) -> None:
        self._federation, self._host, self.layout = federation, federation.host, layout
        self._bits, self._remembers = federation.job.groups.bits, not federation.job.private
        self._stride = max(layout.parameters // _GAIN_SAMPLE, 1)
        if initial is not None:
            self._begin(initial)
        self.record = self._host.get("model", ModelRecord) or _damaged()
        self.values = _required(self._host, version_key(self.record.version))
        if self._remembers:
            # In samples, times the age at landing: it needs no rescaling as sites join.
            self.memory = _required(self._host, "memory")
            self._pass = _required(self._host, "pass")
        self.snapshot = self._take_snapshot()

    @property
    def passes(self) -> int:
        return int(self.record.clock + _PASS_TOLERANCE)

    def widen(self, grid: Grid, flags: Array) -> bool:
        """Whether some value did not fit at 32 bits, so that the sum must not land."""
        overflowed = [int(t) for t in np.flatnonzero(flags % UNCHANGED) if grid.widths[t] == 32]
        for tensor in overflowed:
            self.record.ranges.overflowed(tensor, grid.ranges[tensor])
        if overflowed:
            self._host.put("model", self.record)
            head = msgspec.structs.replace(
                self.snapshot.head, ranges=tuple(self.record.ranges.spans)
            )
            self.snapshot = Snapshot(head, self.snapshot.packed)
        return bool(overflowed)

    def land(self, grid: Grid, sums: list[Array], samples: int, late_factor: float) -> None:
        """Apply a group's sums: of parameters, of statistics, and of flags."""
        record, layout, passes = self.record, self.layout, self.passes
        mass = samples / self._federation.samples
        # The sum is done with once it is applied, so where it fits, the model is built in it.
        fits = sums[0].nbytes == self.values.nbytes
        values = sums[0].view(layout.dtype) if fits else np.empty_like(self.values)
        for tensor, span in enumerate(layout.spans):
            if layout.tensors[tensor].statistic and sums[2][tensor] == UNCHANGED * grid.members:
                values[span] = self.values[span]
            elif layout.tensors[tensor].statistic:
                mean = sums[1][span.start - layout.parameters : span.stop - layout.parameters]
                share = min(mass * late_factor, 1.0)
                values[span] = (1 - share) * self.values[span] + share * grid.units[tensor] * mean
            else:
                worth = late_factor * grid.units[tensor]
                for piece in pieces(span):
                    self._step(piece, sums[0][piece], worth, samples, values[piece])
            if grid.widths[tensor] == 32:
                record.ranges.follow_model(tensor, peak(values[span]), mass)
            else:
                step, overflowed = (
                    peak(sums[0][span]) * grid.units[tensor],
                    sums[2][tensor] / grid.members,
                )
                record.ranges.follow_steps(
                    tensor, self._bits, grid.ranges[tensor], step, float(overflowed), mass
                )
        if record.version not in record.kept:
            self._host.put(version_key(record.version), None)
        self.values = values
        record.version, record.clock = record.version + 1, record.clock + mass
        record.updates += grid.members
        gap_s, record.landed_s = (
            self._federation.elapsed_s - record.landed_s,
            self._federation.elapsed_s,
        )
        record.longest_gap_s = max(record.longest_gap_s, gap_s)
        record.previous = self.snapshot.head.model.hash
        if self.passes > passes:
            self._end_pass()
        self._host.put("model", record)
        self._host.put(version_key(record.version), values)
        if self._remembers:
            self._host.put("memory", self.memory)
        self.snapshot = self._take_snapshot()

    def _step(self, piece: slice, words: Array, worth: float, samples: int, out: Array) -> None:
        """θ += min(γ, 1/m)·(m·H + S), where `words` times `worth` is S / m."""
        total, age = self._federation.samples, rule.age(self.record.clock)
        rate = min(self.record.gain * samples / total, 1.0)
        step = words.astype(out.dtype)
        np.multiply(step, worth * rate, out=out)
        if self._remembers:
            memory = self.memory[piece]
            out += memory * (rate / (age * total))
            step *= worth * samples * age
            memory += step
        out += self.values[piece]

    def _end_pass(self) -> None:
        record, job = self.record, self._federation.job
        if self._remembers:
            start, last_step = self._pass
            now = self.values[: self.layout.parameters : self._stride].astype(float)
            # For each unit of gain, or every rise of the gain would look like a swing.
            step = (now - start) / record.gain
            record.gain = _next_gain(record.gain, step, last_step)
            self._pass = np.stack([now, step])
            self._host.put("pass", self._pass)
        if self.passes % -(-job.training.updates // KEPT_VERSIONS) == 0:
            record.kept.append(record.version)
            if len(record.kept) > min(KEPT_VERSIONS, max(_KEPT_BYTES // self.layout.nbytes, 1)):
                self._host.put(version_key(record.kept.pop(0)), None)

    def _begin(self, initial: Array) -> None:
        peaks = self.layout.peaks(initial)
        if unusable := self.layout.unusable(peaks):
            raise FedqError(f"The initial model has NaN or infinite values in {unusable[0]}.")
        ranges = Ranges.initial(self.layout, self._bits, peaks)
        self._host.put("model", ModelRecord(ranges, landed_s=self._federation.elapsed_s))
        self._host.put(version_key(0), initial)
        if self._remembers:
            sample = initial[: self.layout.parameters : self._stride].astype(float)
            self._host.put("memory", np.zeros(self.layout.parameters, self.layout.dtype))
            self._host.put("pass", np.stack([sample, np.zeros_like(sample)]))

    def _take_snapshot(self) -> Snapshot:
        record, packed = self.record, self.layout.pack(self.values, self._bits)
        ranges = tuple(record.ranges.spans)
        head = Head(record.version, Parcel.of(packed), record.previous, record.clock, ranges)
        return Snapshot(head, packed)


def _next_gain(gain: float, step: Array, last_step: Array) -> float:
    """Lengthen steps while passes keep pointing one way. Without the test on the norm it swings."""
    norm, last_norm = float(np.linalg.norm(step)), float(np.linalg.norm(last_step))
    steady = float(step @ last_step) > 0.4 * norm * last_norm and norm < 1.2 * last_norm
    return min(gain * 1.5, MOST_GAIN) if steady else max(gain / 2, 1.0)


def _required(host: Host, key: str) -> Array:
    array = host.array(key)
    return _damaged() if array is None else array


def _damaged() -> NoReturn:
    raise FedqError(
        "The aggregator's stored model is damaged.",
        "Restore its state folder from a backup, or start a new job from model.safetensors.",
    )
