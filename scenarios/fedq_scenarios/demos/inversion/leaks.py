"""What can be worked out from updates and sums. Each method uses only what its holder has."""

import numpy as np

from fedq.protocol import rule
from fedq.protocol.node import Array
from fedq.tasks.network import Examples, Network
from fedq_scenarios.demos.inversion.observed import Observed


def guess_records(run: Observed, update: Array) -> Array:
    """A guess from each hidden unit, the most believable first.

    A row's gradient for a unit's weights is the row times the gradient for the unit's bias. So
    where only one row of a batch set the unit off, dividing gives back that row.
    """
    tensors, features = run.layout.split(update), run.schema.features
    weights, biases = tensors["hidden0.weight"], tensors["hidden0.bias"]
    inputs = weights[biases != 0] / biases[biases != 0, None]
    guesses = inputs * [c.scale for c in features] + [c.center for c in features]
    genotypes = guesses.round().clip(0, 2)
    believable: Array = genotypes[abs(guesses - genotypes).mean(axis=1).argsort()].astype(int)
    return believable


def regress_sums(run: Observed) -> Array:
    """Each site's typical update, by least squares on the sums and the ledger.

    A site sends its update less its memory of what has landed. If its updates are all alike,
    that is a multiple of one update, and the ledger tells which multiple.
    """
    names = list(run.people)
    landed: dict[str, list[tuple[int, float]]] = {name: [] for name in names}
    clocks = [0.0, *(line["clock"] for line in run.ledger)]
    design = np.zeros((len(run.ledger), len(names)))
    for row, line in enumerate(run.ledger):
        for name, base in zip(line["sites"], line["base_versions"], strict=True):
            memory = sum(worth for version, worth in landed[name] if version <= base)
            left = 1 if run.job.private else 1 - memory / rule.age(clocks[base])
            ticket_clock = clocks[row] - (line["late_factor"] ** -2 - 1)
            sent = left * rule.staleness_weight(ticket_clock - clocks[base])
            landed[name].append(
                (line["version"], sent * line["late_factor"] * rule.age(clocks[row]))
            )
            design[row, names.index(name)] = sent / len(line["sites"])
    sums = [run.read(line, *line["sites"]) for line in run.ledger]
    updates: Array = np.linalg.lstsq(design, sums)[0]
    return updates


def suspicion(network: Network, update: Array, reference: Examples, suspects: Examples) -> Array:
    """How well each suspect's own gradient lines up with a site's update (Homer et al., 2008).

    What the site's population has in common is first taken out, using other people from it.
    """
    usual = network.gradient(reference)
    particular = update - usual * (usual @ update) / (usual @ usual)
    rows = np.arange(len(suspects))[:, None]
    return -np.array([network.gradient(suspects[row]) @ particular for row in rows])
