"""Any PyTorch module as a trainer. Under DP, Opacus supplies each record's gradient."""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

import fedq
from fedq.adapters.layout import differences, layout_of
from fedq.adapters.terms import Terms
from fedq.contract import Charge, Weights
from fedq.errors import FedqError, MissingExtraError

try:
    import torch
except ImportError:
    raise MissingExtraError.naming("torch", "The PyTorch adapter") from None

if TYPE_CHECKING:
    from fedq.adapters.pytorch_private import PrivateGradients

_HALF = (torch.float16, torch.bfloat16)


class TorchTrainer:
    """Trains `module` on `data`, a data set whose records are `(input, ..., target)`.

    `loss(output, target)` is a mean over the batch. `optimizer(parameters)` is called anew for
    each update. `proximal` is FedProx's μ; the job's `training.proximal` if left out.
    """

    charge: Charge | None = None

    def __init__(
        self,
        module: torch.nn.Module,
        data: Any,
        loss: Callable[[Any, Any], torch.Tensor] = torch.nn.functional.cross_entropy,
        optimizer: Callable[[list[torch.Tensor]], Any] = lambda p: torch.optim.SGD(p, lr=0.05),
        *,
        epochs: int = 1,
        batch_size: int = 32,
        proximal: float | None = None,
    ) -> None:
        if not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
            raise FedqError(
                f"TorchTrainer's data is a {type(data).__name__}, which cannot be indexed.",
                "Give it a data set, such as TensorDataset(inputs, targets) or `loader.dataset`.",
            )
        if min(epochs, batch_size, len(data)) < 1 or not (proximal or 0) >= 0:
            raise FedqError(
                "TorchTrainer needs at least one record, `epochs` and `batch_size` of 1 or more, "
                "and `proximal` of 0 or more."
            )
        self.module, self.samples = module, len(data)
        self._data, self._optimizer = data, optimizer
        self._criterion = loss
        self._epochs, self._proximal = epochs, proximal
        self._batches = math.ceil(self.samples / batch_size)
        self._private: PrivateGradients | None = None
        self._entropy: Callable[[int], bytes] = os.urandom
        if not module.training:  # Otherwise layers that were put in eval() stay so.
            module.train()
        self._trained = {n: p for n, p in module.named_parameters() if p.requires_grad}
        if not self._trained:
            raise FedqError("The module has no parameters to train: all are frozen.")
        self.statistics = _shared(module).keys() - dict(module.named_parameters()).keys()

    def join(self, terms: Terms) -> None:
        self._entropy = terms.entropy
        if self._proximal is None:
            self._proximal = terms.job.training.proximal
        if terms.job.private:
            from fedq.adapters.pytorch_private import PrivateGradients  # Opacus is slow to import.

            self.charge = terms.charge(1 / self._batches, self._epochs * self._batches)
            self._private = PrivateGradients(
                self.module, self._loss, self._records, self.samples, self.charge, terms
            )

    def initial(self) -> Weights:
        return {name: _array(tensor) for name, tensor in _shared(self.module).items()}

    def fit(self, weights: Weights) -> Weights:
        _load(self.module, weights)
        # Half-precision parameters are stepped in float32, or small steps would round away.
        masters = {
            name: _like(weights[name], own) if own.dtype in _HALF else own
            for name, own in self._trained.items()
        }
        with torch.random.fork_rng():
            torch.manual_seed(int.from_bytes(self._entropy(8)))
            self._train(masters, weights)
        self.module.zero_grad()
        state = self.module.state_dict()
        changed = masters | {name: state[name] for name in self.statistics if not self._private}
        return weights | {name: _array(tensor) for name, tensor in changed.items()}

    def finish(self, weights: Weights) -> None:
        _load(self.module, weights)

    def _train(self, masters: dict[str, torch.Tensor], base: Weights) -> None:
        optimizer = self._optimizer(list(masters.values()))
        stepped = {id(each) for group in optimizer.param_groups for each in group["params"]}
        if stepped.isdisjoint(map(id, masters.values())):
            raise FedqError("Build the optimizer from the parameters that it is given.")
        anchors = {n: _like(base[n], master) for n, master in masters.items() if self._proximal}
        steps = self._private.steps() if self._private else self._steps()
        for gradients in steps:
            with torch.no_grad():
                for (name, master), gradient in zip(masters.items(), gradients, strict=True):
                    master.grad = None if gradient is None else gradient.to(master)
                    if self._proximal:
                        pull = self._proximal * (master - anchors[name])
                        master.grad = pull if gradient is None else pull + master.grad
            optimizer.step()
            with torch.no_grad():
                for name, own in self._trained.items():
                    if own is not masters[name]:
                        own.copy_(masters[name])

    def _steps(self) -> Iterator[Iterable[torch.Tensor | None]]:
        for _ in range(self._epochs):
            # Even batches, since a last batch of one record breaks BatchNorm.
            for indices in torch.randperm(self.samples).tensor_split(self._batches):
                *inputs, target = self._records(indices.tolist())
                self.module.zero_grad()
                self._loss(self.module(*inputs), target).backward()
                yield [own.grad for own in self._trained.values()]

    def _loss(self, output: Any, target: Any) -> torch.Tensor:
        if torch.is_tensor(output):
            output = output.to(_wide(output.dtype))
        return self._criterion(output, target)

    def _records(self, indices: list[int]) -> list[Any]:
        """A batch, on the module's device and in its precision."""
        if type(self._data) is torch.utils.data.TensorDataset:
            batch = self._data[torch.tensor(indices)]
        else:
            batch = torch.utils.data.default_collate([self._data[index] for index in indices])
        if not isinstance(batch, list | tuple) or len(batch) < 2:
            raise FedqError("Each record of TorchTrainer's data must be a tuple (input, target).")
        first = next(self.module.parameters())
        dtypes = [first.dtype] * (len(batch) - 1) + [_wide(first.dtype)]
        return [
            part.to(first.device, dtype if part.is_floating_point() else part.dtype)
            if torch.is_tensor(part)
            else part
            for part, dtype in zip(batch, dtypes, strict=True)
        ]


def load_model(module: torch.nn.Module, result: str | os.PathLike[str]) -> torch.nn.Module:
    """Fills `module` from a job's output folder or model file, and returns it in eval mode."""
    weights = fedq.load(result).weights
    own = {name: _array(tensor) for name, tensor in _shared(module).items()}
    if faults := differences(layout_of(weights, ()), layout_of(own, ())):
        raise FedqError(f"The model in {result} does not match the module: {faults}.")
    _load(module, weights)
    return module.eval()


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in _HALF else dtype


def _shared(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The state that is federated. A tied tensor goes once, under its first name."""
    shared, seen = {}, set()
    for name, tensor in module.state_dict(keep_vars=True).items():
        if not torch.is_tensor(tensor) or id(tensor) in seen:
            continue
        seen.add(id(tensor))
        # A buffer with infinities is a constant, such as an attention mask.
        if isinstance(tensor, torch.nn.Parameter) or not tensor.isinf().any():
            shared[name] = tensor
    return shared


def _array(tensor: torch.Tensor) -> np.ndarray[Any, Any]:
    array: np.ndarray[Any, Any] = tensor.detach().to("cpu", _wide(tensor.dtype), copy=True).numpy()
    return array


def _like(array: np.ndarray[Any, Any], tensor: torch.Tensor) -> torch.Tensor:
    return torch.tensor(array, device=tensor.device, dtype=_wide(tensor.dtype))


def _load(module: torch.nn.Module, weights: Weights) -> None:
    state = module.state_dict()
    for name, array in weights.items():
        state[name].copy_(torch.tensor(array))
