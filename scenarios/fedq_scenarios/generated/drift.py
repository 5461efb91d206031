"""A stand-in model of any size, for scenarios: each site pulls it towards a point of its own."""

import math
from pathlib import Path

import msgspec
import numpy as np

from fedq.contract import Charge, Weights


class Spec(msgspec.Struct):
    samples: int
    parameters: int
    skew: float
    seed: int
    updates: int


class Drift:
    statistics = frozenset({"spread"})

    def __init__(self, path: Path) -> None:
        spec = msgspec.json.decode(path.read_bytes(), type=Spec)
        self.samples = spec.samples
        # It reads no records, so any charge covers it. This one lets every update fit ε = 3.
        self.charge = Charge(1.0, 1.5 * math.sqrt(spec.updates))
        self.point = np.random.default_rng(spec.seed).standard_normal(spec.parameters, np.float32)
        self.point *= spec.skew
        self.point += 1

    def initial(self) -> Weights:
        return {"point": np.zeros_like(self.point), "spread": np.ones(1, np.float32)}

    def fit(self, weights: Weights) -> Weights:
        point = weights["point"]
        point += 0.5 * (self.point - point)
        return {"point": point, "spread": np.abs(self.point[:1] - point[:1])}

    def metrics(self, weights: Weights) -> dict[str, float]:
        return {"loss": float(np.mean(np.square(weights["point"] - self.point)))}
