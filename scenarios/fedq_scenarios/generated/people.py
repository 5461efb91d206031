"""Generated cohorts of different ancestries, and more people of each who are kept out of training.

A variant has the same effect everywhere. Its frequency differs, and some populations lack it.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

TARGET = "disease"
_LACKING = 0.25  # The share of the variants that a population lacks.
_DRIFT = 0.1  # The spread of a variant's frequency across populations.


class People(NamedTuple):
    cohort: Path
    held_out: Path


def generate_people(
    folder: Path, sizes: Mapping[str, int], *, variants: int, held_out: int, seed: int = 0
) -> dict[str, People]:
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(seed)
    usual = random.uniform(0.2, 0.6, variants)
    effects = random.normal(0, 3 / np.sqrt(variants), variants)
    header = ",".join([*(f"snp{number + 1:03}" for number in range(variants)), TARGET])
    people = {}
    for name, size in sizes.items():
        frequency = random.normal(usual, _DRIFT).clip(0.05) * (random.random(variants) > _LACKING)
        copies = random.binomial(2, frequency.clip(max=0.95), (size + held_out, variants))
        risk = (copies - 2 * usual * (1 - _LACKING)) @ effects
        rows = np.column_stack([copies, risk + random.logistic(size=len(risk)) > 0])
        people[name] = People(folder / f"{name}.csv", folder / f"{name}-held-out.csv")
        for path, part in zip(people[name], np.split(rows, [size]), strict=True):
            np.savetxt(path, part, "%d", ",", header=header, comments="")
    return people
