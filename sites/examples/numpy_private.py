"""DP-SGD by hand: a softmax regression on the digits that declares what each update costs."""

import numpy as np


class PrivateSoftmax:
    def __init__(self, path):
        data = np.load(path)
        self.inputs, self.targets = data["images"] - 0.3, np.eye(10)[data["labels"]]
        self.samples = len(self.inputs)

    def join(self, terms):
        self.noise, self.clip = terms.noise, terms.clip
        self.charge = terms.charge(rate=0.25, steps=4)

    def initial(self):
        return {"w": np.zeros((64, 10))}

    def fit(self, weights):
        w, charge = weights["w"], self.charge
        for _ in range(charge.steps):
            rows = self.noise.poisson_sample(self.samples, charge.rate)
            x, logits = self.inputs[rows], self.inputs[rows] @ w
            errors = np.exp(logits - np.logaddexp.reduce(logits, 1)[:, None]) - self.targets[rows]
            norms = np.linalg.norm(x, axis=1) * np.linalg.norm(errors, axis=1)
            clipped = errors * (self.clip / np.maximum(norms, self.clip))[:, None]
            total = self.noise.perturb(x.T @ clipped, charge.noise * self.clip)
            # The expected size of the sample, since the real one would tell on the records.
            w -= total / (charge.rate * self.samples)
        return {"w": w}
