"""One update, from a downloaded model to the values that a site will mask."""

import numpy as np

from fedq.contract import Learner
from fedq.errors import FedqError
from fedq.protocol.encoding import Values
from fedq.protocol.layout import Layout, peak, pieces
from fedq.protocol.node import Array


def train(
    learner: Learner, layout: Layout, base: Array, memory: Array | None, age: float
) -> Values:
    """Overwrites `base` with the step less the site's memory, and statistics with their values."""
    trained, peaks, unchanged = learner.fit(layout.split(base)), [], []
    with np.errstate(all="ignore"):
        for number, (tensor, span) in enumerate(zip(layout.tensors, layout.spans, strict=True)):
            values = np.ravel(trained[tensor.name])
            if tensor.statistic:
                if np.array_equal(base[span], values):
                    unchanged.append(number)
                base[span] = values
                peaks.append(peak(base[span]))
                continue
            largest = np.float64(0)
            for piece in pieces(span):
                step = base[piece]
                np.subtract(values[piece.start - span.start :][: step.size], step, out=step)
                if memory is not None:
                    step -= memory[piece] * (1 / age)
                largest = np.maximum(largest, peak(step))  # Unlike `max`, it keeps a NaN.
            peaks.append(float(largest))
    if unusable := layout.unusable(peaks):
        raise FedqError(
            f"Training gave NaN or infinite values in {', '.join(unusable[:5])}; "
            "nothing of that update was sent.",
            "Look for gaps or extreme values in this site's data, or lower the learning rate.",
        )
    return Values(base, peaks, unchanged)
