"""Showing a local run's progress: a bar on a terminal, and otherwise a log line now and then."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_LOG_EVERY_S = 5.0
Show = Callable[[dict[str, Any]], None]


def _doing(status: dict[str, Any]) -> str:
    if status["phase"] == "joining":
        waiting = [name for name, site in status["sites"].items() if site["state"] != "joined"]
        return f"waiting for {len(waiting)} of {len(status['sites'])} sites to open their data"
    if status["phase"] == "training":
        return f"training: version {status['version']}"
    return ": ".join([status["phase"], *(each["name"] for each in status["questions"][:1])])


@contextmanager
def showing_progress() -> Iterator[Show]:
    if not sys.stderr.isatty() or os.environ.get("FEDQ_LOG"):
        yield _log_lines()
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    doing = TextColumn("{task.description}", markup=False)
    columns = BarColumn(), TimeElapsedColumn(), doing
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("starting", total=None)

        def show(status: dict[str, Any]) -> None:
            landed, target = status["landed"], status["target"] or None
            text = _doing(status) + (f", {landed} of {target} updates" if target else "")
            bar.update(task, description=text, completed=landed, total=target)

        yield show


def _log_lines() -> Show:
    due, phase = 0.0, ""

    def show(status: dict[str, Any]) -> None:
        nonlocal due, phase
        if time.monotonic() >= due or status["phase"] != phase:
            import structlog

            due, phase = time.monotonic() + _LOG_EVERY_S, status["phase"]
            counts = {key: status[key] for key in ("landed", "target") if status["target"]}
            structlog.get_logger().info(_doing(status), **counts)

    return show
