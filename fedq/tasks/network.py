"""Every built-in model is a dense network; a linear model is one with no hidden layer."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from fedq.contract import Weights

Link = Literal["identity", "logistic", "softmax"]
Floats = NDArray[np.floating[Any]]

# The most that the loss bends, per unit of output.
CURVATURE: dict[Link, float] = {"identity": 1.0, "logistic": 0.25, "softmax": 0.5}


@dataclass(frozen=True)
class Examples:
    inputs: Floats = field(repr=False)  # Rows × inputs.
    targets: Floats = field(repr=False)  # Rows × outputs; one-hot for softmax.
    # Each row's patient, numbered from 0. None if every row is a patient.
    patients: NDArray[np.int64] | None = field(default=None, repr=False)

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, rows: NDArray[Any]) -> "Examples":
        patients = None if self.patients is None else self.patients[rows]
        return Examples(self.inputs[rows], self.targets[rows], patients)

    @cached_property
    def squared_norms(self) -> Floats:
        """In the inputs' own precision, for speed, and rounded up so that clipping still holds."""
        margin = 1 + self.inputs.shape[1] * float(np.finfo(self.inputs.dtype).eps)
        with np.errstate(over="ignore"):
            norms: Floats = np.vecdot(self.inputs, self.inputs).astype(np.float64) * margin
        return norms

    @cached_property
    def shares(self) -> Floats:
        """Each row's part of its patient."""
        return row_shares(self.patients, len(self))


def row_shares(patients: NDArray[np.int64] | None, rows: int) -> Floats:
    return np.ones(rows) if patients is None else 1 / np.bincount(patients)[patients]


def weighted_counts(bins: NDArray[Any], weights: NDArray[Any], size: int = 0) -> Floats:
    return np.bincount(bins, weights, size).astype(np.float64)


def tensor_shapes(sizes: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
    """`sizes` counts the inputs, each hidden layer's units, and the outputs."""
    shapes: dict[str, tuple[int, ...]] = {}
    for prefix, (inputs, outputs) in zip(_prefixes(len(sizes) - 1), pairwise(sizes), strict=True):
        shapes |= {f"{prefix}weight": (outputs, inputs), f"{prefix}bias": (outputs,)}
    return shapes


def initial_weights(sizes: tuple[int, ...]) -> Weights:
    """Zeros, or He's initialisation. It is public, so its seed is fixed."""
    weights = {name: np.zeros(shape, np.float32) for name, shape in tensor_shapes(sizes).items()}
    if len(sizes) > 2:
        random = np.random.default_rng(0)
        for name, tensor in weights.items():
            if tensor.ndim == 2:
                gain = 0.5 if name == "weight" else 2.0
                tensor += random.normal(0, (gain / tensor.shape[1]) ** 0.5, tensor.shape)
    return weights


def _prefixes(layers: int) -> list[str]:
    return [f"hidden{index}." for index in range(layers - 1)] + [""]


def _squared_norms(rows: Floats) -> Floats:
    norms: Floats = np.einsum("ij,ij->i", rows, rows, dtype=np.float64)
    return norms


class Network:
    """Its tensors are views of one `vector`, so that a step is one operation."""

    def __init__(self, weights: Weights, link: Link) -> None:
        self.link = link
        prefixes = _prefixes(len(weights) // 2)
        names = [prefix + part for prefix in prefixes for part in ("weight", "bias")]
        self.vector: Floats = np.concatenate([weights[n].ravel() for n in names], dtype=np.float32)
        self.weights: Weights = {}
        start = 0
        for name in names:
            end = start + weights[name].size
            self.weights[name] = self.vector[start:end].reshape(weights[name].shape)
            start = end
        self.layers = [(self.weights[f"{p}weight"], self.weights[f"{p}bias"]) for p in prefixes]

    def scores(self, inputs: Floats) -> Floats:
        """The outputs before the link: log odds, for a classifier."""
        return self._forward(inputs)[-1]

    def activate(self, scores: Floats) -> Floats:
        if self.link == "identity":
            return scores
        if self.link == "logistic":
            return np.asarray(0.5 + 0.5 * np.tanh(0.5 * scores))
        powers: Floats = np.exp(scores - scores.max(axis=1, keepdims=True))
        powers /= powers.sum(axis=1, keepdims=True)
        return powers

    def gradient(self, examples: Examples) -> Floats:
        """Of the mean loss: cross-entropy, or half the squared error."""
        return _collect(*self._backward(examples.inputs, examples.targets)) / len(examples)

    def clipped_gradient(self, examples: Examples, rows: NDArray[np.intp], clip: float) -> Floats:
        """The sum over `rows` of each row's gradient, clipped to `clip`, times the row's share.

        A row's gradient in a layer is the outer product of its error and its input (with a 1
        for the bias), so its norm is the product of their norms.
        """
        whole = len(rows) == len(examples)
        inputs = examples.inputs if whole else examples.inputs.take(rows, axis=0)
        with np.errstate(all="ignore"):
            layer_inputs, errors = self._backward(inputs, examples.targets[rows])
            norms = [examples.squared_norms[rows], *map(_squared_norms, layer_inputs[1:])]
            squared = sum(_squared_norms(e) * (n + 1) for e, n in zip(errors, norms, strict=True))
            factors = examples.shares[rows] * clip / np.maximum(np.sqrt(squared), clip)
            errors = [(error * factors[:, None]).astype(np.float32) for error in errors]
        # A crafted model can overflow on one record alone, and a NaN would give it away.
        if not (finite := np.isfinite(squared)).all():
            layer_inputs, errors = ([a[finite] for a in part] for part in (layer_inputs, errors))
        return _collect(layer_inputs, errors)

    def _forward(self, inputs: Floats) -> list[Floats]:
        values = [inputs]
        for weight, bias in self.layers:
            if len(values) > 1:
                np.maximum(values[-1], 0, out=values[-1])
            values.append(values[-1] @ weight.T + bias)
        return values

    def _backward(self, inputs: Floats, targets: Floats) -> tuple[list[Floats], list[Floats]]:
        """Each layer's inputs, and the loss's derivatives by its outputs."""
        *layer_inputs, scores = self._forward(inputs)
        errors: list[Floats] = [self.activate(scores) - targets]
        for (weight, _), values in zip(self.layers[:0:-1], layer_inputs[:0:-1], strict=True):
            errors.insert(0, (errors[0] @ weight) * (values > 0))
        return layer_inputs, errors


def _collect(layer_inputs: list[Floats], errors: list[Floats]) -> Floats:
    pairs = zip(layer_inputs, errors, strict=True)
    return np.concatenate([g for x, e in pairs for g in ((e.T @ x).ravel(), e.sum(axis=0))])
