"""Reading a finished job's weights."""

import os
from pathlib import Path

import safetensors.numpy

from fedq.contract import Weights
from fedq.errors import FedqError


def read_weights(result: str | os.PathLike[str]) -> Weights:
    """`result` is a job's output folder, or its model file."""
    path = Path(result, "model.safetensors") if Path(result).is_dir() else Path(result)
    try:
        return safetensors.numpy.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise FedqError(f"Cannot read a model from {path}: {error}.") from None
