"""A whole federation on one machine: a broker, the aggregator and each site, as real processes."""

import json
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import msgspec
import structlog

from fedq.errors import FedqError
from fedq.job import Job
from fedq.provisioning.federation import AGGREGATOR, FederationFolder
from fedq.runtime.endpoint import DEFAULT_CHUNK_BYTES, parse_address
from fedq_broker.local import LocalBroker
from fedq_scenarios.local.failures import (
    BROKER,
    CANNOT_WRITE,
    Failure,
    describe_failures,
    forget_failure,
    read_failure,
)
from fedq_scenarios.local.nursery import Nursery
from fedq_scenarios.local.orders import AggregatorOrder, Order, SiteOrder
from fedq_scenarios.local.workspace import Plan, Workspace
from fedq_scenarios.out_folder import holding

log = structlog.get_logger()

MOST_RESTARTS = 3
# It takes half a second to import, and a table that fits in one batch does without it.
_ACCOUNTANT, _ONE_BATCH_BYTES = "fedq.privacy.prv", 64 << 10
_POLL_S = 0.1
# How long sites get to exit by themselves; and one that has failed, to leave word of why.
_PARTING_S, _LAST_WORD_S = 1.5, 10.0

Summary = dict[str, Any]


class LocalFederation:
    """Entering provisions the parties and starts the broker; leaving kills every process.

        with LocalFederation(Plan(job, sites), out) as federation:
            federation.start()
            federation.kill("north")
            federation.start("north")
            summary = federation.wait()

    A party is a site's name, "aggregator" or "broker". One that dies without `kill` is started
    again by `poll` and `wait`. The methods may be called from several threads.
    """

    def __init__(
        self,
        plan: Plan,
        out: Path,
        *,
        broker: str | None = None,
        chunk_bytes: int = DEFAULT_CHUNK_BYTES,
        wait_for_all: bool = True,
        journal: bool = False,
        nursery: Nursery | None = None,
    ) -> None:
        plan.check()
        if broker:
            parse_address(broker)  # Refuses a bad one before anything is written.
        self.plan = plan
        self.workspace = Workspace(out, plan)
        self.broker = None if broker else LocalBroker()
        self.url = self.broker.url if self.broker else str(broker)
        # A party that is named here connects to this address instead, such as a proxy's.
        self.urls: dict[str, str] = {}
        # Of the parties that are running.
        self.pids: dict[str, int] = {}
        self.failures: dict[str, Failure] = {}
        self._chunk_bytes, self._wait_for_all, self._journal = chunk_bytes, wait_for_all, journal
        self._given_nursery = nursery
        self._crashes: Counter[str] = Counter()
        self._leaving: set[str] = set()
        self._ended = False
        self._lock = threading.RLock()

    def __enter__(self) -> Self:
        out = self.workspace.out
        with ExitStack() as stack:
            stack.enter_context(holding(out))
            if self.broker:
                stack.callback(self.broker.kill)
            self._nursery = self._given_nursery or Nursery(len(self.plan.sites))
            stack.callback(self._nursery.close)
            self._nursery.preload(shared_imports(self.plan.job, self.plan.sites.values()))
            self.workspace.prepare(self._chunk_bytes)
            (out / "status.json").unlink(missing_ok=True)
            self.start(BROKER) if self.broker else self._reach_broker()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()
        self.pids.clear()

    def start(self, *parties: str) -> None:
        """With no names, the aggregator and every site. One that is running is left alone."""
        with self._lock:
            for name in parties or (AGGREGATOR, *self.plan.sites):
                if name == BROKER:
                    self._own_broker.start()
                    self.pids[name] = self._own_broker.pid or 0
                else:
                    forget_failure(self.workspace.folder(name))
                    self.failures.pop(name, None)
                    order = msgspec.json.encode(self._order(name)).decode()
                    self.pids[name] = self._nursery.start(name, order)

    def kill(self, party: str) -> None:
        """As `kill -9` does. It stays down until `start`."""
        with self._lock:
            self.pids.pop(party, None)
            if party == BROKER:
                self._own_broker.kill()
            else:
                self._nursery.signal(party, signal.SIGKILL)

    def leave(self, site: str) -> None:
        """The site tells the aggregator that it has left the job."""
        with self._lock:
            self.kill(site)
            self._leaving.add(site)
            self.start(site)

    def status(self) -> dict[str, Any] | None:
        """The aggregator's status.json, at most half a second old while it runs."""
        try:
            status: dict[str, Any] = json.loads((self.workspace.out / "status.json").read_bytes())
        except FileNotFoundError:
            return None
        return status

    def poll(self, wait_s: float = 0) -> Summary | None:
        """The summary once the job is done. If it has failed, the cause is raised."""
        with self._lock:
            self._attend(wait_s)
            if self._ended:
                self._let_sites_part(_PARTING_S, self.plan.sites)
                self._let_sites_part(_LAST_WORD_S, self._known_to_have_failed())
            if any(not failure.in_training for failure in self.failures.values()):
                self._let_sites_part(_POLL_S, self.plan.sites)
                stopped = {name for name, each in self.failures.items() if not each.in_training}
                self.workspace.note_failure(stopped & self.plan.sites.keys())
                raise FedqError("\n".join(describe_failures(self.failures)))
            if not self._ended:
                return None
            self.workspace.note("done")
            summary: Summary = json.loads((self.workspace.out / "summary.json").read_bytes())
            return summary

    def wait(self, progress: Callable[[dict[str, Any]], None] | None = None) -> Summary:
        while (summary := self.poll(_POLL_S)) is None:
            if progress and (status := self.status()):
                progress(status)
            time.sleep(0)  # Lets another thread take the lock.
        return summary

    @property
    def _own_broker(self) -> LocalBroker:
        if self.broker is None:
            raise FedqError("The broker was given with --broker, so this run cannot control it.")
        return self.broker

    def _order(self, name: str) -> Order:
        folder, url = str(self.workspace.folder(name)), self.urls.get(name, self.url)
        if name != AGGREGATOR:
            return SiteOrder(name, folder, url, self.plan.job, leaving=name in self._leaving)
        model, out = self.plan.earlier_model, str(self.workspace.out)
        earlier = str(model.absolute()) if model else None
        return AggregatorOrder(
            name, folder, url, self.plan.job, out, earlier, self._wait_for_all, self._journal
        )

    def _reach_broker(self) -> None:
        """Parties would wait for a wrong address for ever."""
        from fedq.provisioning.check import check_login

        check_login(FederationFolder(self.workspace.folder(AGGREGATOR)).endpoint(self.url))

    def _attend(self, wait_s: float) -> None:
        exits = self._nursery.exits(wait_s)
        if self.broker and self.broker.pid is None:
            exits[BROKER] = 1
        for name in [name for name in self.pids if name in exits]:
            del self.pids[name]
            folder = self.workspace.folder(name)
            if failure := read_failure(folder):
                self.failures[name] = failure
                if failure.in_training:
                    log.warning("site failed", site=name, cause=failure.cause)
            elif exits[name] == CANNOT_WRITE:
                raise FedqError(
                    f"{name} cannot write to {folder}.",
                    "Check that the disk has room, then run this again. Nothing has been lost.",
                )
            elif exits[name] != 0:
                self._revive(name, exits[name])
                continue
            self._ended |= name == AGGREGATOR

    def _revive(self, name: str, code: int) -> None:
        how = f"signal {-code}" if code < 0 else f"exit code {code}"
        self._crashes[name] += 1
        if self._crashes[name] <= MOST_RESTARTS:
            log.warning("process died; restarting it", party=name, how=how)
            self.start(name)
            return
        may_leave = name in self.plan.sites and name not in self._leaving
        if may_leave:
            self.leave(name)
        self.failures[name] = Failure(
            f"Its process died {self._crashes[name]} times, last with {how}.",
            "Check that it has the memory it needs.",
            in_training=may_leave,
        )

    def _known_to_have_failed(self) -> list[str]:
        sites = (self.status() or {}).get("sites", {})
        return [name for name, site in sites.items() if site["state"] == "failed"]

    def _let_sites_part(self, limit_s: float, sites: Iterable[str]) -> None:
        deadline = time.monotonic() + limit_s
        staying = set(sites) - self._leaving
        while staying & self.pids.keys() and (left_s := deadline - time.monotonic()) > 0:
            self._attend(left_s)


def shared_imports(job: Job, data: Iterable[Path]) -> list[str]:
    """What the nursery imports once, so that no child has to. A wrong guess costs only time."""
    if job.kind == "custom":
        return ["fedq.tasks.custom", *([_ACCOUNTANT] if job.private else [])]
    large = any(path.is_dir() or path.stat().st_size > _ONE_BATCH_BYTES for path in data)
    return [_ACCOUNTANT] if job.private and (large or job.training.batch_size) else []
