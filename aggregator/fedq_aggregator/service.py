"""A live aggregator."""

import asyncio
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from fedq.protocol.messages import Signed
from fedq.protocol.node import Host
from fedq.runtime.endpoint import Endpoint
from fedq.runtime.exports import write_json
from fedq.runtime.shell import Outputs, Shell, now_s
from fedq.runtime.store import Store
from fedq_aggregator.core.aggregator import Aggregator
from fedq_aggregator.core.setup import AggregatorSetup
from fedq_aggregator.journal import Journal
from fedq_aggregator.results import LOGS, Results

_EXPORT_EVERY_S = 2.0
# Writing the newest model may take about this share of the time.
_EXPORT_SHARE = 0.02


class _SpendingFile(msgspec.Struct):
    sites: dict[str, Signed]
    format: int = 1


async def serve_aggregator(
    setup: AggregatorSetup,
    endpoint: Endpoint,
    out: Path,
    *,
    spending_file: Path | None = None,
    journal: bool = False,
) -> dict[str, Any]:
    """Run or resume the job in `out`, and return its summary. Cancelling stops it safely.

    `out` gets state/, status.json and the results. `spending_file` carries the sites' signed
    privacy ledgers from job to job, for a site that is restored from a backup. `journal`
    records every input, for a replay.
    """
    if spending_file and spending_file.exists():
        kept = msgspec.json.decode(spending_file.read_bytes(), type=_SpendingFile)
        setup = replace(setup, spending=kept.sites)
    with Store(out / "state") as store:
        kind = Journal if journal else Aggregator
        node = kind(setup, Host(store, os.urandom, now_s()), endpoint.chunk_bytes)
        shell = Shell(
            node, store, Outputs(out, LOGS), endpoint, setup.roster.federation, "aggregator"
        )
        exporter = _Exporter(node, shell, out, spending_file)
        exporting = asyncio.create_task(exporter.keep_fresh())
        try:
            await shell.run()
        except asyncio.CancelledError:
            await exporter.stop(exporting)
            exporter.write()
            raise
        finally:
            await exporter.stop(exporting)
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

    async def keep_fresh(self) -> None:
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

    async def stop(self, exporting: asyncio.Task[None]) -> None:
        self._stopping.set()
        await exporting

    def write(self) -> dict[str, Any]:
        self._write_spending()
        return Results.of(self._node).write(self._out)

    def _write_spending(self) -> None:
        if self._spending_file:
            members = self._node.federation.members.items()
            sites = {name: m.record.spending for name, m in members if m.record.spending}
            write_json(
                self._spending_file,
                _SpendingFile({**self._node.federation.setup.spending, **sites}),
            )
