"""Each tensor's fixed-point range: a public function of the model and of earlier sums."""

import msgspec

from fedq.protocol.layout import Layout

_LEAST, _MOST = 1e-20, 1e33
_ZERO_RANGE = 64.0
# At 32 bits a range stays between these multiples of its tensor's largest value.
_ROOM, _MOST_ROOM = 64.0, 2.0**14
_OVERFLOW_GROWTH = 256.0
# Narrow rings keep this much room over the largest recent step, and grow so on overflow.
_NARROW_ROOM = {16: 16.0, 8: 2.0}
_NARROW_GROWTH = {16: 4.0, 8: 1.5}


def _bounded(span: float) -> float:
    return min(max(span, _LEAST), _MOST)


class Ranges(msgspec.Struct):
    spans: list[float]
    # A range that once overflowed never shrinks back, or it would cost another sum.
    floors: list[float]
    # How many narrow sums in a row every member has overflowed.
    streaks: list[int]

    @classmethod
    def initial(cls, layout: Layout, bits: int, peaks: list[float]) -> "Ranges":
        spans = []
        for tensor, peak in zip(layout.tensors, peaks, strict=True):
            if bits == 32 or tensor.statistic:
                most = _MOST_ROOM * peak or _ZERO_RANGE
                spans.append(max(_ROOM * peak, min(_ZERO_RANGE, most)))
            else:
                spans.append(_NARROW_ROOM[bits] * (peak or 1.0) / 4)
        return cls([_bounded(span) for span in spans], [0.0] * len(spans), [0] * len(spans))

    def overflowed(self, tensor: int, span: float) -> None:
        self.floors[tensor] = max(self.floors[tensor], _bounded(span * _OVERFLOW_GROWTH))
        self.spans[tensor] = max(self.spans[tensor], self.floors[tensor])

    def follow_model(self, tensor: int, peak: float, mass: float) -> None:
        span = self.spans[tensor]
        if peak and span > _MOST_ROOM * peak:
            span *= 0.5**mass  # Slowly: a tensor may only be passing through zero.
        self.spans[tensor] = _bounded(max(span, _ROOM * peak, self.floors[tensor]))

    def follow_steps(
        self, tensor: int, bits: int, used: float, step: float, overflowed: float, mass: float
    ) -> None:
        """`step` is the peak of a sum under the range `used`, which a share of sites overflowed."""
        span = self.spans[tensor]
        self.streaks[tensor] = min(self.streaks[tensor] + 1, 4) if overflowed >= 1 else 0
        if overflowed > 0:
            steepness = min(overflowed, 1) * max(self.streaks[tensor], 1) ** 2
            span = max(span, used * _NARROW_GROWTH[bits] ** steepness)
        elif step:
            span *= 0.6**mass
        self.spans[tensor] = _bounded(max(span, _NARROW_ROOM[bits] * step))
