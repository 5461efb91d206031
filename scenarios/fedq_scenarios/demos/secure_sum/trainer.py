"""The trainer of `fedq demo secure-sum`."""

import time
from pathlib import Path

import numpy as np

from fedq.contract import Weights


class HeldConstant:
    """Its file holds a sample count and a value. It waits while a .hold file lies beside that."""

    def __init__(self, path: Path) -> None:
        samples, value = path.read_text(encoding="utf-8").split()
        self.samples, self._value = int(samples), float(value)
        self._hold = path.with_suffix(".hold")

    def initial(self) -> Weights:
        return {"w": np.zeros(1)}

    def fit(self, weights: Weights) -> Weights:
        while self._hold.exists():
            time.sleep(0.02)
        return {"w": np.array([self._value])}
