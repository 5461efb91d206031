"""Loss, accuracy and AUC."""

import numpy as np
from numpy.typing import NDArray

from fedq.contract import Weights
from fedq.tasks.network import Examples, Floats, Link, Network, weighted_counts
from fedq.tasks.schema import Schema


def row_losses(link: Link, scores: Floats, targets: Floats) -> Floats:
    """Cross-entropy in nats, or the squared error of the standardised target."""
    scores = scores.astype(np.float64)
    losses: Floats
    if link == "identity":
        losses = np.square(scores - targets)[:, 0]
    elif link == "logistic":
        losses = (np.logaddexp(0, scores) - targets * scores)[:, 0]
    else:
        losses = np.logaddexp.reduce(scores, axis=1) - (targets * scores).sum(axis=1)
    return losses


def row_hits(scores: Floats, targets: Floats) -> NDArray[np.bool_]:
    if scores.shape[1] == 1:
        return np.asarray((scores[:, 0] > 0) == (targets[:, 0] == 1))
    return np.asarray(scores.argmax(axis=1) == targets.argmax(axis=1))


def log_odds(scores: Floats) -> Floats:
    """Of the second of two classes."""
    return scores[:, 0] if scores.shape[1] == 1 else scores[:, 1] - scores[:, 0]


def is_second(targets: Floats) -> NDArray[np.bool_]:
    return np.asarray(targets[:, min(1, targets.shape[1] - 1)] == 1)


def auc(negatives: Floats, positives: Floats) -> dict[str, float]:
    """From each class's counts at rising scores. With one class there is none."""
    if min(negatives.sum(), positives.sum()) <= 0:
        return {}
    wins = positives @ (negatives.cumsum() - negatives / 2)
    return {"auc": float(np.clip(wins / negatives.sum() / positives.sum(), 0, 1))}


def in_target_units(schema: Schema, loss: float) -> float:
    return min(float(loss) * schema.target.scale * schema.target.scale, 1e308)


def measure(schema: Schema, weights: Weights, examples: Examples) -> dict[str, float]:
    scores = Network(weights, schema.link).scores(examples.inputs)
    return measure_scores(schema, scores, examples)


def measure_scores(schema: Schema, scores: Floats, examples: Examples) -> dict[str, float]:
    if not len(examples):
        return {}
    loss = float(row_losses(schema.link, scores, examples.targets).mean())
    metrics = {"loss": in_target_units(schema, loss)}
    if schema.link == "identity":
        spread = float(examples.targets.var(dtype=np.float64))
        return metrics | ({"r2": 1 - loss / spread} if spread else {})
    metrics["accuracy"] = float(row_hits(scores, examples.targets).mean())
    if len(schema.labels) == 2:
        _, ranks = np.unique(log_odds(scores), return_inverse=True)
        positive = is_second(examples.targets)
        metrics |= auc(weighted_counts(ranks, ~positive), weighted_counts(ranks, positive))
    return metrics
