"""Scenarios from Python."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from fedq.errors import FedqError
from fedq.logs import ensure_logs
from fedq_scenarios.progress import progress_bar
from fedq_scenarios.results.folder import recorded_mode
from fedq_scenarios.results.outcome import Outcome
from fedq_scenarios.scenario import Scenario, parse_scenario, read_scenario
from fedq_scenarios.simulator import recording

Source = str | PathLike[str] | Mapping[str, Any]


def load_scenario(source: Source, seed: int | None = None) -> Scenario:
    if isinstance(source, Mapping):
        scenario = parse_scenario(source, Path.cwd())
    else:
        scenario = read_scenario(source if isinstance(source, str) else Path(source))
    return scenario if seed is None else replace(scenario, seed=seed)


def run_scenario(
    scenario: Source,
    out: str | PathLike[str],
    *,
    seed: int | None = None,
    live: bool = False,
    speed: float | None = None,
) -> Outcome:
    """Run a library scenario by name, a scenario file, or the same as a dict."""
    loaded = load_scenario(scenario, seed)
    ensure_logs()
    if speed and not live:
        raise FedqError("A speed goes with a live run only: virtual time takes none.")
    if live:
        from fedq_scenarios.live.runner import run_live

        return run_live(loaded, Path(out), speed)
    with progress_bar("Simulating", loaded.duration_s) as show_time:
        return recording.simulate(loaded, Path(out), show_time)


def replay_run(folder: str | PathLike[str]) -> str:
    """Returns what was reproduced, or raises `FedqError` with the first thing that was not."""
    if (mode := recorded_mode(Path(folder))) is None:
        raise FedqError(
            f"{folder} holds no recorded run.", "Give the --out folder of `fedq scenario run`."
        )
    if mode == "live":
        from fedq_scenarios.live.replay import replay_journal

        return replay_journal(Path(folder))
    return recording.replay(Path(folder))
