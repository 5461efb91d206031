"""A live aggregator."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedq.protocol.messages import Signed
from fedq.protocol.node import Host
from fedq.provisioning.documents import Document
from fedq.provisioning.files import read_document, write_document
from fedq.runtime.endpoint import Endpoint
from fedq.runtime.shell import MakeShell, Outputs, Shell, now_s
from fedq.runtime.store import Store
from fedq_aggregator.core.aggregator import Aggregator
from fedq_aggregator.core.setup import AggregatorSetup
from fedq_aggregator.journal import Journal
from fedq_aggregator.results import LOGS, Results

_STATUS_EVERY_S = 0.5  # Progress bars follow it.
_EXPORT_EVERY_S = 2.0
# Writing the newest model may take about this share of the time.
_EXPORT_SHARE = 0.02


class _SpendingFile(Document, frozen=True):
    sites: dict[str, Signed]


async def serve_aggregator(
    setup: AggregatorSetup,
    endpoint: Endpoint,
    out: Path,
    *,
    spending_file: Path | None = None,
    journal: bool = False,
    make_shell: MakeShell = Shell,
) -> dict[str, Any]:
    """Run or resume the job in `out`, and return its summary. Cancelling stops it safely.

    `out` gets state/, status.json and the results. `spending_file` carries the sites' signed
    privacy ledgers from job to job, for a site that is restored from a backup. `journal`
    records every input, for a replay.
    """
    if spending_file and spending_file.exists():
        kept = read_document(spending_file, _SpendingFile, "a copy of the sites' privacy ledgers")
        setup = replace(setup, spending=kept.sites)
    with Store(out / "state") as store:
        kind = Journal if journal else Aggregator
        node = kind(setup, Host(store, os.urandom, now_s()), endpoint.chunk_bytes)
        outputs, federation = Outputs(out, LOGS, _STATUS_EVERY_S), setup.roster.federation
        shell = make_shell(node, store, outputs, endpoint, federation, "aggregator")
        exporter = _Exporter(node, shell, out, spending_file)
        try:
            async with exporter.keeping_fresh():
                await shell.run()
        except asyncio.CancelledError:
            exporter.write()
            raise
        summary = exporter.write()
    if node.ending and node.ending.error:
        raise node.ending.error
    return summary


class _Exporter:
    def __init__(
        self, node: Aggregator, shell: Shell, out: Path, spending_file: Path | None
    ) -> None:
        self._node, self._shell, self._out, self._spending_file = node, shell, out, spending_file
        self._stopping = asyncio.Event()

    @asynccontextmanager
    async def keeping_fresh(self) -> AsyncIterator[None]:
        """Leaving waits for a write that is under way: its thread cannot be cancelled."""
        refreshing = asyncio.create_task(self._refresh())
        try:
            yield
        finally:
            self._stopping.set()
            await refreshing

    def write(self) -> dict[str, Any]:
        self._write_spending()
        return Results.of(self._node).write(self._out)

    async def _refresh(self) -> None:
        pause_s, version = _EXPORT_EVERY_S, -1
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), pause_s)
                return
            await self._shell.committed()
            training = self._node.course.training
            if training and training.model.record.version != version and not self._node.course.end:
                began_s, version = now_s(), training.model.record.version
                self._write_spending()
                await asyncio.to_thread(Results.of(self._node).write, self._out)
                pause_s = max(_EXPORT_EVERY_S, (now_s() - began_s) / _EXPORT_SHARE)

    def _write_spending(self) -> None:
        if self._spending_file:
            known = self._node.federation.sites.items()
            sites = {name: site.record.spending for name, site in known if site.record.spending}
            earlier = self._node.federation.setup.spending
            write_document(self._spending_file, _SpendingFile({**earlier, **sites}))
