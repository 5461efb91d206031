"""The constants and weights of the update rule that both sides use. See docs/protocol.md."""

import math
from collections.abc import Sequence

from fedq.protocol.messages import UpdateOffer

# Stops a false clock from silencing every member but one.
LEAST_STALENESS_WEIGHT = 0.1
_MEMORY_PASSES = 10.0


def late_factor(passes: float) -> float:
    return 1 / math.sqrt(1 + max(passes, 0))


def staleness_weight(passes: float) -> float:
    return max(LEAST_STALENESS_WEIGHT, late_factor(passes))


def age(clock: float) -> float:
    """Memories are stored times the age at which they landed, and read divided by today's."""
    return _MEMORY_PASSES + clock


def shares(offers: Sequence[UpdateOffer]) -> list[float]:
    """Each member's part of its group's samples."""
    total = sum(offer.samples for offer in offers)
    return [offer.samples / total for offer in offers]
