"""One party of a local run, in a process that the nursery has forked."""

import asyncio
import gc
import logging
import os
import sys
from importlib import import_module
from pathlib import Path

import structlog
from structlog.typing import EventDict

import fedq.runtime.probe  # noqa: F401  Imported once here, rather than in every child.
from fedq.errors import FedqError
from fedq.kinds import MODULES
from fedq.logs import configure_logs
from fedq.provisioning.federation import AGGREGATOR, FederationFolder
from fedq.runtime.shell import MakeShell, Shell
from fedq_aggregator.launch import aggregator_service
from fedq_scenarios.local.failures import Failure, leave_failure
from fedq_scenarios.local.orders import AggregatorOrder, Order, SiteOrder, read_order
from fedq_sites.core.setup import JoinError
from fedq_sites.folder import SiteFolder
from fedq_sites.launch import site_service


def main(encoded: str, make_shell: MakeShell = Shell) -> None:
    order = read_order(encoded)
    _become(order.name)
    _import_task(order)
    folder, started = Path(order.folder), False
    try:
        if isinstance(order, SiteOrder):
            service = site_service(
                SiteFolder(folder),
                url=order.url,
                one_job=True,
                leaving=order.leaving,
                make_shell=make_shell,
            )
            started = True
            asyncio.run(service)
        else:
            asyncio.run(_aggregate(order, make_shell))
    except FedqError as error:
        in_training = started and not isinstance(error, JoinError)
        leave_failure(folder, Failure(error.cause, error.remedy, in_training))
    except OSError as error:
        leave_failure(folder, Failure(f"{error.filename or 'A file'}: {error.strerror or error}."))


async def _aggregate(order: AggregatorOrder, make_shell: MakeShell) -> None:
    await aggregator_service(
        FederationFolder(Path(order.folder)),
        order.job,
        Path(order.out),
        earlier_model=Path(order.earlier_model) if order.earlier_model else None,
        url=order.url,
        wait_for_all=order.wait_for_all,
        journal=order.journal,
        make_shell=make_shell,
    )


def _become(name: str) -> None:
    if shared := sys.modules.get("numpy.random"):
        shared.seed()  # Or every site's trainer would draw the same numbers.
    if name != AGGREGATOR:  # Which has the cores to itself when it writes results.
        os.environ.setdefault("POLARS_MAX_THREADS", os.environ["OMP_NUM_THREADS"])
    configure_logs()
    if not os.environ.get("FEDQ_LOG"):
        structlog.configure(
            processors=[_drop_failures, *structlog.get_config()["processors"]],
            wrapper_class=structlog.make_filtering_bound_logger(logging.WARNING),
        )
    structlog.contextvars.bind_contextvars(party=name)


def _import_task(order: Order) -> None:
    """Now, alongside the other parties, rather than later while they wait."""
    gc.disable()
    import_module(MODULES[order.job.kind][isinstance(order, AggregatorOrder)])
    gc.freeze()
    gc.enable()


def _drop_failures(_logger: object, _level: str, line: EventDict) -> EventDict:
    """The run itself reports them, once."""
    if line["event"] in ("left the job", "site failed"):
        raise structlog.DropEvent
    return line
