"""A user's trainer at a site: built once, checked at every step, and charged under DP."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from numbers import Integral
from typing import Any

import msgspec
import numpy as np
import safetensors.numpy

from fedq.adapters.failures import users_code
from fedq.adapters.layout import Tensor, as_weights, differences, layout_of, pack, unpack
from fedq.adapters.terms import Terms
from fedq.contract import Charge, Profile, SiteContext, Statement, Weights
from fedq.errors import FedqError, Rejected
from fedq.privacy.accountant import affordable, epsilon

INITIAL = "initial"
# The running averages of BatchNorm in PyTorch and Keras.
_BATCH_NORM = ("running_mean", "running_var", "moving_mean", "moving_variance")
_NO_DP = 'Or train without DP: `dp = false` under [privacy], and `mode = "pods"` under [groups].'


class TrainerSite:
    """Both the `Participant` and its `Learner`."""

    def __init__(self, context: SiteContext) -> None:
        if context.trainer is None:
            raise FedqError(
                "A `custom` job needs a trainer, and this site has none.",
                "Name yours with `--trainer FILE.py:NAME`.",
            )
        self._context = context
        self.notes: Mapping[str, bytes] = {}
        with self._guard("Building the trainer"):
            self._trainer: Any = context.trainer(context.data)
            samples = _checked_samples(self._trainer)
            if hasattr(self._trainer, "join"):
                self._trainer.join(Terms(context.job, context.entropy))
            elif context.job.training.proximal:
                raise FedqError(
                    "The job sets training.proximal, which this trainer would ignore.",
                    "Remove it, or read `terms.job.training.proximal` in a method `join(terms)`.",
                )
            self.charge = _declared(self._trainer) if context.job.private else None
        self.plan = self._plan(self.charge) if self.charge else ()
        with self._guard("The trainer's initial()"):
            initial = as_weights(self._trainer.initial(), "The trainer's initial()")
            self._layout = layout_of(initial, _statistics(self._trainer, initial))
        if broken := non_finite(initial):
            raise FedqError(f"The trainer's initial() has NaN or infinity in `{broken}`.")
        # Taken now: once it has trained, a trainer's initial() may well return what it learnt.
        self._initial: bytes | None = safetensors.numpy.save(
            {name: np.asarray(array, order="C") for name, array in initial.items()}
        )
        self.profile = Profile(samples, pack(self._layout))

    def answer(self, name: str, payload: bytes) -> Statement:
        if name != INITIAL or self._initial is None:
            raise Rejected("unknown_question")
        return Statement(self._initial)

    def learner(self, preparation: bytes) -> "TrainerSite":
        if faults := differences(self._layout, unpack(preparation)):
            raise FedqError(
                f"The tensors of {self._context.name} differ from the other sites': {faults}.",
                "Give every site the same model. No shape may depend on a site's own records.",
            )
        self._initial = None
        return self

    def fit(self, weights: Weights) -> Weights:
        fixed = {n: a.copy() for n, a in weights.items() if self.charge and _is_batch_norm(n)}
        with self._guard("The trainer's fit()"):
            trained = as_weights(self._trainer.fit(self._ordered(weights)), "The trainer's fit()")
            if self.charge and _declared(self._trainer) != self.charge:
                raise FedqError(
                    "The trainer changed its `charge` during the job, so the update was held back.",
                    "Keep the rate, noise and steps the same in every fit().",
                )
        trained = self._conformed(trained)
        for name, before in fixed.items():
            if not np.array_equal(trained[name], before):
                raise FedqError(
                    f"The trainer's fit() changed `{name}`. BatchNorm averages the records "
                    "without noise, which DP does not cover, so the update was held back.",
                    f"Use GroupNorm or LayerNorm. {_NO_DP}",
                )
        return trained

    def finish(self, weights: Weights) -> None:
        if hasattr(self._trainer, "finish"):
            with self._guard("The trainer's finish()"):
                self._trainer.finish(self._ordered(weights))

    def _ordered(self, weights: Weights) -> Weights:
        """In the order of initial(), for trainers that go by position."""
        return {name: weights[name] for name in self._layout}

    def _conformed(self, trained: Weights) -> Weights:
        """NumPy widens types freely, so a change of width is undone; one of kind is an error."""
        found = layout_of(trained, ())
        for name in found.keys() & self._layout.keys():
            expected = self._layout[name]
            castable = np.can_cast(trained[name].dtype, expected.dtype, "same_kind")
            dtype = expected.dtype if castable else found[name].dtype
            found[name] = Tensor(dtype, found[name].shape, expected.statistic)
        if faults := differences(found, self._layout):
            raise FedqError(
                f"The trainer's fit() returned other tensors than its initial(): {faults}.",
                "Return every tensor, with the same name, shape and type.",
            )
        with np.errstate(over="ignore"):  # The protocol stops an infinite update.
            return {n: trained[n].astype(t.dtype, copy=False) for n, t in self._layout.items()}

    def _plan(self, charge: Charge) -> tuple[Charge, ...]:
        job = self._context.job
        budget, delta = job.privacy.epsilon, job.privacy.delta
        updates = affordable(charge, job.training.updates, budget, delta)
        if not updates:
            raise FedqError(
                f"One fit() of the trainer costs ε = {epsilon([charge], delta):.3g}, "
                f"and the whole job has ε = {budget:g}.",
                "Add noise or take fewer steps; `fedq privacy --epsilon` finds the noise.",
            )
        return (Charge(charge.rate, charge.noise, charge.steps * updates),)

    def _guard(self, doing: str) -> AbstractContextManager[None]:
        return users_code(doing, self._context.folder / "trainer-error.txt")


def non_finite(weights: Weights) -> str | None:
    return next((name for name, array in weights.items() if not np.isfinite(array).all()), None)


def _is_batch_norm(name: str) -> bool:
    return name.removesuffix(":0").endswith(_BATCH_NORM)


def _checked_samples(trainer: Any) -> int:
    if lacking := [name for name in ("samples", "initial", "fit") if not hasattr(trainer, name)]:
        raise FedqError(
            f"The trainer, a {type(trainer).__name__}, has no `{'`, `'.join(lacking)}`.",
            "NAME(path) must return an object with `samples`, `initial()` and `fit(weights)`.",
        )
    samples = trainer.samples
    if not isinstance(samples, Integral) or not 1 <= int(samples) <= 10**12:
        raise FedqError(
            "The trainer's `samples` is not a whole number from 1 to 10^12.",
            "Set it to the number of records that this site trains on.",
        )
    return int(samples)


def _statistics(trainer: Any, initial: Weights) -> set[str]:
    declared = set(getattr(trainer, "statistics", ()))
    if unknown := declared - initial.keys():
        raise FedqError(
            f"The trainer's `statistics` names `{min(map(str, unknown))}`, which is no tensor.",
            "Make it a set of names from initial().",
        )
    return declared | set(filter(_is_batch_norm, initial))


def _declared(trainer: Any) -> Charge:
    charge = getattr(trainer, "charge", None)
    if not isinstance(charge, Charge):
        raise FedqError(
            "This job uses differential privacy, and the trainer declares no `charge`.",
            "If each fit() is DP-SGD, set `charge = fedq.Charge(rate, noise, steps)` on the "
            f"trainer, or use fedq.adapters.pytorch, which does both. {_NO_DP}",
        )
    try:
        fields = {k: np.asarray(v).item() for k, v in msgspec.structs.asdict(charge).items()}
        return msgspec.convert(fields, Charge)
    except msgspec.ValidationError as error:
        raise FedqError(f"The trainer's `charge` is not valid: {error}.") from None
