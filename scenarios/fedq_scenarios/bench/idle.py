"""A trainer that does no work, so that all the time measured is the protocol's."""

from pathlib import Path

import numpy as np

from fedq.contract import Weights


class Idle:
    samples = 1000

    def __init__(self, path: Path) -> None:
        seed, size = map(int, path.read_text().split())
        self._weights = {"w": np.random.default_rng(seed).random(size, np.float32) - 0.5}

    def initial(self) -> Weights:
        return {"w": np.zeros_like(self._weights["w"])}

    def fit(self, weights: Weights) -> Weights:
        return self._weights
