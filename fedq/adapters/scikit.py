"""scikit-learn's incremental linear models and multi-layer perceptrons as trainers."""

import os
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

import fedq
from fedq.adapters.terms import Terms
from fedq.contract import Weights
from fedq.errors import FedqError, MissingExtraError
from fedq.protocol.identity import digest

try:
    from sklearn.base import clone, is_classifier
    from sklearn.utils import check_array
except ImportError:
    raise MissingExtraError.naming("sklearn", "The scikit-learn adapter") from None


class SklearnTrainer:
    """Trains a copy of `estimator` by `partial_fit`. A classifier needs every site's `classes`."""

    def __init__(
        self,
        estimator: Any,
        features: Any,
        targets: ArrayLike,
        *,
        classes: ArrayLike | None = None,
        epochs: int = 1,
    ) -> None:
        self._features = check_array(features, "csr", dtype=np.float64, ensure_all_finite=False)
        self._targets, self._epochs = np.asarray(targets), epochs
        self.samples, width = self._features.shape
        if self._targets.shape[:1] != (self.samples,) or epochs < 1:
            raise FedqError("SklearnTrainer needs a target for each row, and at least one epoch.")
        values = self._features if isinstance(self._features, np.ndarray) else self._features.data
        if not np.isfinite(values).all():
            raise FedqError("The features have NaN or infinity.", "Fill in or drop those rows.")
        self.estimator = _shaped(estimator, width, self._targets.shape[1:], classes)
        if classes is not None and self._targets.ndim == 1:
            _require_known(self._targets, self.estimator.classes_)
        # Sites whose columns or classes differ get different tensors, so they never mix.
        listed = {"columns": getattr(features, "columns", None), "classes": classes}
        self._markers = {
            _marker(what, np.unique(names) if what == "classes" else names): np.zeros(1, np.uint8)
            for what, names in listed.items()
            if names is not None
        }

    def join(self, terms: Terms) -> None:
        if terms.job.training.proximal:
            raise FedqError("scikit-learn has no proximal term.", "Remove training.proximal.")
        if self.estimator.random_state is None:
            self.estimator.random_state = np.random.RandomState(int.from_bytes(terms.entropy(4)))

    def initial(self) -> Weights:
        return {name: own.copy() for name, own in _arrays(self.estimator).items()} | self._markers

    def fit(self, weights: Weights) -> Weights:
        self.finish(weights)
        for _ in range(self._epochs):
            self.estimator.partial_fit(self._features, self._targets)
        return self.initial()

    def finish(self, weights: Weights) -> None:
        _fill(self.estimator, weights)


def load_model(
    estimator: Any, result: str | os.PathLike[str], *, classes: ArrayLike | None = None
) -> Any:
    """A fitted copy of `estimator`, from a job's output folder or model file."""
    weights = fedq.load(result).weights
    layers = [weights[f"coefs_.{i}"] for i in range(len(weights)) if f"coefs_.{i}" in weights]
    if layers:
        multiple = not is_classifier(estimator) and layers[-1].shape[1] > 1
        fitted = _shaped(estimator, len(layers[0]), layers[-1].shape[1:] * multiple, classes)
    else:
        fitted = _shaped(estimator, weights.get("coef_", np.zeros(1)).shape[-1], (), classes)
    shapes_agree = all(
        n in weights and weights[n].shape == a.shape for n, a in _arrays(fitted).items()
    )
    if not shapes_agree or (
        classes is not None and _marker("classes", fitted.classes_) not in weights
    ):
        raise FedqError(
            f"The model in {result} does not match this {type(estimator).__name__}.",
            "Give the estimator and the classes that the sites trained with.",
        )
    _fill(fitted, weights)
    return fitted


def _shaped(template: Any, width: int, outputs: tuple[int, ...], classes: ArrayLike | None) -> Any:
    """A copy with arrays of the right shapes, made from a row of zeros and so from no record."""
    estimator, name = clone(template), type(template).__name__
    unsuitable = FedqError(
        f"A {name} cannot be federated by averaging its weights.",
        "Use an SGDClassifier, SGDRegressor or Perceptron without `average`, or an MLPClassifier "
        "or MLPRegressor. Scale features beforehand, by the same constants at every site.",
    )
    linear = hasattr(estimator, "sparsify")
    if not hasattr(estimator, "partial_fit") or getattr(estimator, "average", False):
        raise unsuitable
    if not linear and not hasattr(estimator, "hidden_layer_sizes"):
        raise unsuitable
    if is_classifier(estimator) != (classes is not None):
        raise FedqError(
            f"A {name} {'needs' if classes is None else 'takes no'} `classes`.",
            "For a classifier, list every class that any site has, such as classes=[0, 1].",
        )
    batch = getattr(estimator, "batch_size", 1)
    rows = batch if isinstance(batch, int) else 1  # Fewer than a batch would draw a warning.
    zeros, targets = np.zeros((rows, width)), np.zeros((rows, *outputs))
    if classes is None:
        estimator.partial_fit(zeros, targets)
    else:
        known = np.unique(classes)
        estimator.partial_fit(zeros, targets if outputs else known[:1].repeat(rows), classes=known)
    if linear:
        _fill(estimator, {name: np.zeros(()) for name in _arrays(estimator)})
    return estimator


def _arrays(estimator: Any) -> Weights:
    """The estimator's own arrays, not copies."""
    if not hasattr(estimator, "coefs_"):
        names = ("coef_", "intercept_", "offset_")
        return {name: getattr(estimator, name) for name in names if hasattr(estimator, name)}
    return {
        f"{name}.{index}": array
        for name in ("coefs_", "intercepts_")
        for index, array in enumerate(getattr(estimator, name))
    }


def _fill(estimator: Any, weights: Weights) -> None:
    for name, own in _arrays(estimator).items():
        own[...] = weights[name]


def _marker(what: str, names: Any) -> str:
    # 1 and 1.0 are one class.
    text = [f"{name:.17g}" if isinstance(name, float) else str(name) for name in names]
    return f"{what} {digest(what, *map(str.encode, text)).hex()[:12]}"


def _require_known(targets: np.ndarray[Any, Any], classes: np.ndarray[Any, Any]) -> None:
    if unknown := int(np.count_nonzero(~np.isin(targets, classes))):
        raise FedqError(
            f"{unknown} of the targets are not among `classes`.",
            "List every class that any site has, spelt as in the data.",
        )
