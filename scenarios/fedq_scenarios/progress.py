"""Progress, on stderr: a bar on a terminal. Elsewhere a run logs a line now and then."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import structlog

_LOG_EVERY_S = 5.0
# It is shown the aggregator's status.json.
ShowStatus = Callable[[dict[str, Any]], None]


def _has_bar() -> bool:
    return sys.stderr.isatty() and not os.environ.get("FEDQ_LOG")


@contextmanager
def progress_bar(label: str, total: float | None) -> Iterator[Callable[..., None]]:
    """Yields a function of how much is done. It also takes a new `description` or `total`."""
    if not _has_bar():
        yield lambda _, **__: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(label, total=total)
        yield lambda done, **changes: bar.update(task, completed=done, **changes)


@contextmanager
def run_progress() -> Iterator[ShowStatus]:
    def show(status: dict[str, Any]) -> None:
        landed, target = status["landed"], status["target"] or None
        text = _doing(status) + (f", {landed} of {target} updates" if target else "")
        update(landed, description=text, total=target)

    with progress_bar("starting", None) as update:
        yield show if _has_bar() else _log_lines()


def _log_lines() -> ShowStatus:
    due_s, phase = 0.0, ""

    def show(status: dict[str, Any]) -> None:
        nonlocal due_s, phase
        if time.monotonic() >= due_s or status["phase"] != phase:
            due_s, phase = time.monotonic() + _LOG_EVERY_S, status["phase"]
            counts = {key: status[key] for key in ("landed", "target") if status["target"]}
            structlog.get_logger().info(_doing(status), **counts)

    return show


def _doing(status: dict[str, Any]) -> str:
    if status["phase"] == "joining":
        waiting = [name for name, site in status["sites"].items() if site["state"] != "joined"]
        return f"waiting for {len(waiting)} of {len(status['sites'])} sites to open their data"
    if status["phase"] == "training":
        return f"training: version {status['version']}"
    return ": ".join([status["phase"], *(each["name"] for each in status["questions"][:1])])
