"""What befalls each message on its way to the broker."""

import random

from fedq_scenarios.scenario import Faults

_REORDER_S = 5.0


def delays_s(faults: Faults, chance: random.Random, speed: float = 1.0) -> list[float]:
    """How late each copy of one message is. A lost message has no copy."""

    def befalls(share: float) -> bool:
        return share > 0 and chance.random() < share

    reorder_s = _REORDER_S / speed
    repeats = [reorder_s / max(chance.random(), 0.001)] if befalls(faults.repeat) else []
    if befalls(faults.reorder):
        return [*repeats, reorder_s * chance.random()]
    return repeats if befalls(faults.loss) else [*repeats, 0.0]
