"""Trainers for federations under test. A site's data is a JSON file that says what it does."""

import json
import time

import numpy as np


class Scripted:
    def __init__(self, path):
        self.script = json.loads(path.read_text())
        self.status = path.with_name("out") / "status.json"
        self.samples = self.script.get("samples", 100)
        with path.with_suffix(".built").open("a") as built:
            built.write("built\n")

    def initial(self):
        return {"w": np.zeros(self.script.get("size", 3), self.script.get("dtype", "float32"))}

    def fit(self, weights):
        if self.script.get("raises"):
            raise RuntimeError("disk on fire")
        while "awaits_failure" in self.script and not self._one_has_failed():
            time.sleep(0.02)
        return {"w": np.full_like(weights["w"], self.script["value"])}

    def _one_has_failed(self):
        sites = json.loads(self.status.read_text())["sites"] if self.status.exists() else {}
        return any(site["state"] == "failed" for site in sites.values())


class BatchNorm(Scripted):
    """Its variance collapses at once, so a stale step would overshoot below zero."""

    def initial(self):
        return {
            "w": np.zeros(1),
            "bn.running_var": np.full(4, 50, np.float32),
            "bn.num_batches_tracked": np.array(0),
        }

    def fit(self, weights):
        count = weights["bn.num_batches_tracked"]
        assert (count.dtype, count.shape) == (np.int64, ())
        assert (weights["bn.running_var"] > 0).all(), "the variance is not positive"
        return {
            "w": weights["w"] + 0.1 * (1 - weights["w"]),
            "bn.running_var": np.full(4, self.script["value"]),
            "bn.num_batches_tracked": count + 10,
        }
