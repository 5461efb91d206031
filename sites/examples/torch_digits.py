"""A small convolutional net on the digits: with BatchNorm, and without it for DP."""

from functools import partial

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

from fedq.adapters.pytorch import TorchTrainer


def network(norm=nn.BatchNorm2d):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Unflatten(1, (1, 8, 8)),
        *(nn.Conv2d(1, 16, 3, padding=1), norm(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, padding=1), norm(32), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(512, 10)),
    )


def private_network():
    return network(partial(nn.GroupNorm, 4))


def records(path):
    data = np.load(path)
    return TensorDataset(torch.tensor(data["images"]), torch.tensor(data["labels"]))


def batch_norm(path):
    return TorchTrainer(network(), records(path), optimizer=partial(torch.optim.SGD, lr=0.02))


def private(path):
    optimizer = partial(torch.optim.SGD, lr=0.3)
    return TorchTrainer(private_network(), records(path), optimizer=optimizer, batch_size=64)
