"""Times an epoch of private logistic regression against Opacus's, on the same rows."""

import os
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from fedq.contract import Charge
from fedq.errors import MissingExtraError
from fedq.privacy.noise import Noise
from fedq.tasks.network import Examples, Network, initial_weights
from fedq.tasks.sgd import dp_sgd

NOISE, CLIP, LEARNING_RATE = 1.0, 1.0, 0.5
EPOCHS = 5

# Trains for one more epoch, and returns the weights.
Epoch = Callable[[], Any]


def measure(rows: int = 20_000, features: int = 1000, batch: int = 256) -> dict[str, Any]:
    """Each one's quickest epoch, in seconds, and its accuracy after them all.

    "opacus" is its `make_private` as documented. "opacus_indexed" is the same with batches
    cut straight from the tensors, which spares it the data loader.
    """
    random = np.random.default_rng(0)
    inputs = random.standard_normal((rows, features), np.float32)
    labels = inputs @ random.standard_normal(features, np.float32) > 0
    examples = Examples(inputs, labels[:, None].astype(np.float32))
    runners = {
        "fedq": _fedq(examples, batch),
        "opacus": _opacus(examples, batch, indexed=False),
        "opacus_indexed": _opacus(examples, batch, indexed=True),
    }
    result: dict[str, Any] = {"rows": rows, "features": features, "batch": batch}
    for _ in range(EPOCHS):  # In turns, so that a busy spell slows them alike.
        for name, epoch in runners.items():
            start = time.perf_counter()
            weight = epoch()
            taken = time.perf_counter() - start
            result[f"{name}_s"] = min(taken, result.get(f"{name}_s", taken))
            result[f"{name}_accuracy"] = float(np.mean(((inputs * weight).sum(1) > 0) == labels))
    result["speedup"] = result["opacus_s"] / result["fedq_s"]
    result["speedup_over_indexed"] = result["opacus_indexed_s"] / result["fedq_s"]
    return result


def _fedq(examples: Examples, batch: int) -> Epoch:
    rows, features = examples.inputs.shape
    network, steps = Network(initial_weights((features, 1)), "logistic"), -(-rows // batch)

    def epoch() -> Any:
        dp_sgd(
            network,
            Examples(examples.inputs, examples.targets),  # Afresh, so no norm is cached.
            Charge(1 / steps, NOISE, steps),  # Opacus's rate and steps for this batch size.
            Noise(os.urandom),
            clip=CLIP,
            learning_rate=LEARNING_RATE,
            samples=rows,
        )
        return network.weights["weight"]

    return epoch


def _opacus(examples: Examples, batch: int, *, indexed: bool) -> Epoch:
    try:
        import torch
        from opacus import PrivacyEngine
    except ImportError:
        raise MissingExtraError.naming("torch", "This benchmark") from None

    data = torch.utils.data.TensorDataset(
        *map(torch.from_numpy, (examples.inputs, examples.targets))
    )
    linear = torch.nn.Linear(examples.inputs.shape[1], 1)
    with warnings.catch_warnings(action="ignore"):  # That its generator is not a secure one.
        module, optimizer, loader = PrivacyEngine().make_private(
            module=linear,
            optimizer=torch.optim.SGD(linear.parameters(), lr=LEARNING_RATE),
            data_loader=torch.utils.data.DataLoader(data, batch_size=batch),
            noise_multiplier=NOISE,
            max_grad_norm=CLIP,
        )

    def epoch() -> Any:
        batches = (data[torch.tensor(rows)] for rows in loader.batch_sampler) if indexed else loader
        with warnings.catch_warnings(action="ignore"):
            for inputs, targets in batches:
                optimizer.zero_grad()
                loss = torch.nn.functional.binary_cross_entropy_with_logits(module(inputs), targets)
                loss.backward()
                optimizer.step()
        return linear.weight.detach().numpy()

    return epoch
