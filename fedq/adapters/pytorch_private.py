"""DP-SGD for a PyTorch module: Opacus's per-record gradients, with fedq's sampling and noise."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import structlog
import torch
from torch import nn

from fedq.adapters.terms import Terms
from fedq.contract import Charge
from fedq.errors import FedqError, MissingExtraError

try:
    from opacus import GradSampleModule
    from opacus.validators import ModuleValidator
except ImportError:
    raise MissingExtraError.naming("torch", "Training a PyTorch module under DP") from None

# Per-record gradients held at once. A larger batch is taken in parts.
_MAX_GRADIENT_VALUES = 1 << 25
_TOLERANCE = 0.03  # Of a gradient's length; above bfloat16's rounding.
_FIX = (
    "opacus.validators.ModuleValidator.fix(module) swaps BatchNorm, LSTM, GRU and attention "
    "for layers that suit DP. Or set `dp = false` under [privacy]."
)


class PrivateGradients:
    def __init__(
        self,
        module: nn.Module,
        loss: Callable[[Any, Any], torch.Tensor],
        records: Callable[[list[int]], list[Any]],
        samples: int,
        charge: Charge,
        terms: Terms,
    ) -> None:
        _refuse_unsuitable_layers(module)
        for layer in module.modules():
            if getattr(layer, "inplace", None) is True:  # Opacus's hooks forbid it.
                vars(layer)["inplace"] = False
        self._module, self._loss, self._records = module, loss, records
        self._samples, self._charge, self._terms = samples, charge, terms
        self._trained = {n: p for n, p in module.named_parameters() if p.requires_grad}
        self._sizes = [parameter.numel() for parameter in self._trained.values()]

    def steps(self) -> Iterator[list[torch.Tensor]]:
        """One update's noised gradients; each is taken at the parameters as they then are."""
        buffers = {name: buffer.clone() for name, buffer in self._module.named_buffers()}
        self._refuse_mixing()
        self._overflowed = False
        hooked = GradSampleModule(self._module, loss_reduction="sum", strict=False)
        try:
            self._refuse_unseen_uses(hooked)
            for _ in range(self._charge.steps):
                yield self._gradients(hooked)
        finally:
            hooked.to_standard_module()
        if self._overflowed:
            structlog.get_logger().warning("records with NaN or infinite gradients were left out")
        for name, buffer in self._module.named_buffers():
            if name not in buffers or not torch.equal(buffer, buffers[name]):
                raise FedqError(
                    f"Training changed the buffer `{name}` without noise, which DP does not "
                    "cover, so the update was held back.",
                    "Keep no running state in the module, or set `dp = false` under [privacy].",
                )

    def _gradients(self, hooked: Any) -> list[torch.Tensor]:
        noise, clip, rate = self._terms.noise, self._terms.clip, self._charge.rate
        sample = noise.poisson_sample(self._samples, rate).tolist()
        total = torch.zeros(sum(self._sizes), dtype=torch.float64)
        part = max(1, _MAX_GRADIENT_VALUES // len(total))
        for start in range(0, len(sample), part):
            each = self._per_record(hooked, sample[start : start + part])
            norms = torch.stack([rows.norm(dim=1) for rows in each]).norm(dim=0)
            # A crafted model can overflow on one record alone, and failing would give it away.
            if not (finite := norms.isfinite()).all():
                self._overflowed = True
                each, norms = [rows[finite] for rows in each], norms[finite]
            scale = clip / norms.clamp(min=clip)
            total += torch.cat([scale.to(rows) @ rows for rows in each]).cpu()
        noised = noise.perturb(total.numpy(), self._charge.noise * clip)
        noised /= rate * self._samples
        pieces = zip(
            torch.from_numpy(noised).split(self._sizes), self._trained.values(), strict=True
        )
        return [piece.view(parameter.shape) for piece, parameter in pieces]

    def _per_record(self, hooked: Any, indices: list[int]) -> list[torch.Tensor]:
        """For each parameter, a row of gradient for each record."""
        *inputs, target = self._records(indices)
        hooked.zero_grad(set_to_none=True)
        # Each record is a batch of its own, so no loss can let one record sway another's gradient.
        alone = torch.vmap(self._single_loss, randomness="different")
        _backward(alone(hooked(*inputs), target).sum())
        return [_rows(name, own, len(indices)) for name, own in self._trained.items()]

    def _single_loss(self, output: Any, target: Any) -> torch.Tensor:
        return self._loss(_batch_of_one(output), _batch_of_one(target))

    def _refuse_unseen_uses(self, hooked: Any) -> None:
        """Opacus misses the use of a weight outside its own layer, and says nothing.

        The record is made up, so that no crafted model can make this fail on a real one.
        """
        inputs = [torch.ones_like(x) if torch.is_tensor(x) else x for x in self._records([0])[:-1]]
        hooked.zero_grad(set_to_none=True)
        outputs = _tensors(hooked(*inputs))
        _backward(torch.stack([part.float().square().sum() for part in outputs]).sum())
        true = {name: own.grad for name, own in self._trained.items() if own.grad is not None}
        length = sum(float(each.float().norm()) ** 2 for each in true.values()) ** 0.5
        for name, gradient in true.items():
            missed = _rows(name, self._trained[name], 1).view(gradient.shape) - gradient
            layer = self._module.get_submodule(name.rpartition(".")[0])
            if (padding := getattr(layer, "padding_idx", None)) is not None:
                missed[padding] = 0  # Opacus trains this row like any other.
            if missed.norm() > _TOLERANCE * length:
                raise FedqError(
                    f"`{name}` is used outside its layer, where Opacus cannot see its gradient.",
                    "Use it through a second layer that shares it: `second.weight = first.weight`.",
                )

    def _refuse_mixing(self) -> None:
        """Clipping bounds a record's effect only if no record's output depends on another's."""
        outputs = []
        for neighbour in (0, self._samples // 2, self._samples - 1):
            with torch.no_grad(), torch.random.fork_rng():  # The same dropout each time.
                output = self._module(*self._records([0, neighbour])[:-1])
            outputs.append([part[0] for part in _tensors(output)])
        for other in outputs[1:]:
            for one, two in zip(outputs[0], other, strict=True):
                if not torch.allclose(one, two, rtol=1e-4, atol=1e-6, equal_nan=True):
                    raise FedqError(
                        "The module's output for one record depends on the others in its batch, "
                        "so clipping could not bound a record's effect.",
                        "Take no statistics across the batch, and keep the batch as dimension 0.",
                    )


def _backward(loss: torch.Tensor) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Full backward hook is firing")
        loss.backward()


def _rows(name: str, parameter: nn.Parameter, count: int) -> torch.Tensor:
    found = parameter.grad_sample
    if found is None and parameter.grad is None:  # Not used in this pass.
        found = parameter.new_zeros(count, parameter.numel())
    if not torch.is_tensor(found) or len(found) != count:
        raise FedqError(
            f"Opacus cannot tell each record's gradient of `{name}`.",
            "Call each layer as a module, in train mode, with the batch as dimension 0.",
        )
    return found.reshape(count, -1).to(torch.promote_types(found.dtype, torch.float32))


def _batch_of_one(value: Any) -> Any:
    if isinstance(value, dict):
        return type(value)(**{key: _batch_of_one(part) for key, part in value.items()})
    return value[None] if torch.is_tensor(value) else [_batch_of_one(part) for part in value]


def _tensors(value: Any) -> list[torch.Tensor]:
    if torch.is_tensor(value):
        return [value]
    parts = value.values() if isinstance(value, dict) else value
    return [tensor for part in parts for tensor in _tensors(part)]


def _refuse_unsuitable_layers(module: nn.Module) -> None:
    for name, layer in module.named_modules():
        what = f"The layer `{name}` ({type(layer).__name__})"
        trained = any(own.requires_grad for own in layer.parameters())
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            if trained or layer.training or not layer.track_running_stats:
                raise FedqError(f"{what} mixes the records of a batch, which DP forbids.", _FIX)
        elif getattr(layer, "max_norm", None) is not None:
            raise FedqError(
                f"{what} has a `max_norm`, which rewrites the rows that records use, unnoised.",
                "Leave `max_norm` out.",
            )
        elif trained and (check := ModuleValidator.VALIDATORS.get(type(layer))) and check(layer):
            raise FedqError(f"{what} is one that Opacus cannot train.", _FIX)
