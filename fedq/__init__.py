"""Asynchronous federated learning and GWAS under secure aggregation.

These names, and `fedq.adapters.pytorch` and `fedq.adapters.scikit`, are the public API.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedq.contract import Charge, Trainer, Weights
    from fedq.errors import FedqError
    from fedq.invoke import command
    from fedq.tasks.model import Model, load
    from fedq_aggregator.report import write_report
    from fedq_scenarios.api import replay_run, run_scenario
    from fedq_scenarios.local.api import run

__all__ = [
    "Charge",
    "FedqError",
    "Model",
    "Trainer",
    "Weights",
    "command",
    "load",
    "replay_run",
    "run",
    "run_scenario",
    "write_report",
]

# Imported on first use, so that the command starts quickly and no role loads another's code.
_HOMES = {
    "fedq.contract": ("Charge", "Trainer", "Weights"),
    "fedq.errors": ("FedqError",),
    "fedq.invoke": ("command",),
    "fedq.tasks.model": ("Model", "load"),
    "fedq_aggregator.report": ("write_report",),
    "fedq_scenarios.api": ("replay_run", "run_scenario"),
    "fedq_scenarios.local.api": ("run",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(module), name)
    raise AttributeError(f"module 'fedq' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
