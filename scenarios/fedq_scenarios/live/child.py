"""One party of a live run: the process of `fedq run`, slowed down and crashed to order."""

import os
import random
import signal
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from fedq.protocol.node import Commit, Work
from fedq.runtime.connection import FIRST_RETRY_S, LONGEST_RETRY_S
from fedq.runtime.shell import Shell
from fedq_scenarios.live.pace import crashing_path, read_pace
from fedq_scenarios.local import child
from fedq_scenarios.local.orders import read_order
from fedq_scenarios.simulator.process import training_time_s

LOG_NAME = "log.txt"
_LEAST_KEEPALIVE_S = 2


class PacedShell(Shell):
    def __init__(self, workspace: Path, *arguments: Any) -> None:
        node, store, outputs, endpoint, federation, party = arguments
        pace = read_pace(workspace)
        keepalive_s = max(_LEAST_KEEPALIVE_S, round(endpoint.keepalive_s / pace.speed))
        endpoint = replace(endpoint, keepalive_s=keepalive_s)
        super().__init__(node, store, outputs, endpoint, federation, party)
        self._connection.longest_retry_s = max(2 * FIRST_RETRY_S, LONGEST_RETRY_S / pace.speed)
        self._train_s, self._crash = pace.train_s.get(party, 0.0), pace.crash
        self._crashing, self._chance = crashing_path(workspace), random.Random()

    def _start(self, work: Work) -> None:
        def at_its_pace() -> object:
            due_s = time.monotonic() + training_time_s(self._train_s, self._chance)
            result = work.function()
            time.sleep(max(0, due_s - time.monotonic()))
            return result

        super()._start(replace(work, function=at_its_pace) if work.kind == "training" else work)

    def _commit(self, commit: Commit) -> None:
        """It may die just before, or just after."""
        doomed = self._chance.random() < self._crash and self._crashing.exists()
        if not doomed or self._chance.random() < 0.5:
            super()._commit(commit)
        if doomed:
            os.kill(os.getpid(), signal.SIGKILL)


def main(encoded: str) -> None:
    folder = Path(read_order(encoded).folder)
    workspace = folder.parent.parent
    with (folder / LOG_NAME).open("ab") as log:
        os.dup2(log.fileno(), 2)
    child.main(encoded, partial(PacedShell, workspace))
