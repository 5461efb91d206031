"""The smallest trainer: each site returns a constant, and the model is their weighted mean.

fedq run constants.toml --trainer constants.py:Constant --out out \\
    --site a=constants/a.txt --site b=constants/b.txt --site c=constants/c.txt
"""

import numpy as np


class Constant:
    def __init__(self, path):
        samples, value = path.read_text().split()
        self.samples, self.value = int(samples), float(value)

    def initial(self):
        return {"w": np.zeros(1)}

    def fit(self, weights):
        return {"w": np.array([self.value])}
