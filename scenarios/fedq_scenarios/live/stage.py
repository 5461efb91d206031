"""The processes of a live run, and what a scenario may do to them."""

import shutil
import signal
import sqlite3
import time
from contextlib import closing
from pathlib import Path

from fedq_scenarios.local.federation import LocalFederation
from fedq_scenarios.local.nursery import Nursery
from fedq_scenarios.local.workspace import Plan
from fedq_scenarios.scenario import AGGREGATOR

_POLL_S = 0.005


class Stage(LocalFederation):
    def __init__(self, plan: Plan, out: Path, nursery: Nursery) -> None:
        super().__init__(plan, out, wait_for_all=False, journal=True, nursery=nursery)
        # Parties that were killed at a durable write. The scenario decides when they return.
        self.crashed: list[str] = []
        self.expects_crashes = False

    def start_and_wait(self, *parties: str) -> None:
        """Until each has written its status, or has ended."""
        for name in parties:
            self.start(name)
        for name in parties:
            folder = self.workspace.out if name == AGGREGATOR else self.workspace.folder(name)
            while name in self.pids and not (folder / "status.json").exists():
                self.poll()
                time.sleep(_POLL_S)

    def restart(self, party: str) -> None:
        self.kill(party)
        self.start(party)

    def join(self, site: str) -> None:
        self._leaving.discard(site)
        self.restart(site)

    def touch_state(self, site: str, how: str) -> None:
        """Back up, restore, wipe or damage its state, while it is stopped."""
        running, folder = site in self.pids, self.workspace.folder(site)
        state, backup = folder / "state", folder / "backup"
        self.kill(site)
        if how == "damage":
            _damage(state / "state.db")
        else:
            source, target = (state, backup) if how == "backup" else (backup, state)
            shutil.rmtree(target, ignore_errors=True)
            if how != "wipe" and source.exists():
                shutil.copytree(source, target)
        if running:
            self.start(site)

    def _revive(self, name: str, code: int) -> None:
        if self.expects_crashes and code == -signal.SIGKILL:
            self.crashed.append(name)
        else:
            super()._revive(name, code)


def _damage(database: Path) -> None:
    """No stored array matches its hash any more."""
    if database.exists():
        with closing(sqlite3.connect(database)) as db, db:
            db.execute("UPDATE facts SET hash = x'00' WHERE form IS NOT NULL")
