"""`fedq.run`: a whole federation on one machine, from Python."""

import inspect
import os
from collections.abc import Callable, Mapping
from contextlib import closing, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedq.errors import FedqError
from fedq_scenarios.local.nursery import Nursery

if TYPE_CHECKING:
    from fedq.contract import Trainer
    from fedq.job import Job

AnyPath = str | os.PathLike[str]


def run(
    job: "AnyPath | Mapping[str, Any] | Job",
    sites: Mapping[str, AnyPath],
    out: AnyPath,
    *,
    trainer: "str | Callable[[Path], Trainer] | None" = None,
    earlier_model: AnyPath | None = None,
    broker: str | None = None,
    chunk_kib: int = 512,
    progress: bool = True,
) -> dict[str, Any]:
    """Run or resume `job`, with a process for each site, and return its summary.json.

    `job` is a job file's path, or its tables as a dict. `sites` gives each site's data.
    `trainer` is "FILE.py:NAME", or a class or function that was imported from a file.
    If a site fails in training and the others finish, the summary says why under "failures".
    """
    if not isinstance(sites, Mapping):
        raise FedqError("`sites` must name each site.", 'Give a dict: {"north": "north.csv", ...}.')
    with closing(Nursery(len(sites))) as nursery:
        from fedq.job import Job, parse_job, read_job
        from fedq.logs import ensure_logs
        from fedq_scenarios.local.federation import LocalFederation
        from fedq_scenarios.local.workspace import Plan
        from fedq_scenarios.progress import run_progress

        ensure_logs()
        if not isinstance(job, Job):
            job = parse_job(job) if isinstance(job, Mapping) else read_job(Path(job))
        plan = Plan(
            job,
            {name: Path(path) for name, path in sites.items()},
            _reference(trainer) if callable(trainer) else trainer,
            Path(earlier_model) if earlier_model else None,
        )
        federation = LocalFederation(
            plan, Path(out), broker=broker, chunk_bytes=chunk_kib << 10, nursery=nursery
        )
        with federation, run_progress() if progress else nullcontext() as show:
            federation.start()
            summary = federation.wait(show)
    if federation.failures:
        summary["failures"] = {name: each.cause for name, each in federation.failures.items()}
    return summary


def _reference(trainer: Callable[..., object]) -> str:
    """Each site runs the trainer's file for itself. Nothing is pickled."""
    module, name = inspect.getmodule(trainer), getattr(trainer, "__name__", "")
    file = getattr(module, "__file__", None)
    if not module or not file or module.__name__ == "__main__" or vars(module).get(name) != trainer:
        raise FedqError(
            "Each site builds the trainer in a process of its own, so it must be defined at the "
            "top level of a file other than the running script.",
            'Move it to one (in a notebook, with %%writefile), and pass "FILE.py:NAME".',
        )
    return f"{file}:{name}"
