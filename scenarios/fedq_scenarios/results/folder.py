"""A scenario's folder. A run replaces an earlier one's results there, and nothing else."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import msgspec

from fedq.errors import FedqError
from fedq.runtime.exports import rewrite_log, write_json
from fedq_scenarios.out_folder import holding, remove_results
from fedq_scenarios.scenario import Scenario

RECORD_VERSION = 1
RECORD, SCENARIO, TRACE = "run.json", "scenario.toml", "trace.tsv.gz"
# Generated data; what stays at each simulated site; and the parties of a live run.
DATA, SITES, LIVE = "data", "sites", "live"
Mode = Literal["simulated", "live"]


class Record(msgspec.Struct):
    mode: Mode
    format: int = RECORD_VERSION


@contextmanager
def fresh_folder(out: Path, scenario: Scenario, mode: Mode) -> Iterator[None]:
    with holding(out):
        if any(out.iterdir()):
            _clear(out, scenario)
        write_json(out / RECORD, Record(mode))
        (out / SCENARIO).write_text(scenario.to_toml(), encoding="utf-8")
        yield


def _clear(out: Path, scenario: Scenario) -> None:
    if not recorded_mode(out):
        raise FedqError(
            f"{out} holds files that are not a scenario's results.", "Give a new --out."
        )
    for path in scenario.inputs:
        if any(path.is_relative_to(out.resolve() / name) for name in (DATA, SITES, LIVE)):
            raise FedqError(
                f"The scenario reads {path}, which a new run in {out} would delete.",
                "Move that file, or give a new --out.",
            )
    remove_results(out, DATA, SITES, LIVE, TRACE)


def recorded_mode(folder: Path) -> Mode | None:
    """None unless a scenario ran there. Other programs write a run.json too."""
    try:
        record = msgspec.json.decode((folder / RECORD).read_bytes(), type=Record)
    except (OSError, msgspec.DecodeError):
        return None
    if record.format > RECORD_VERSION:
        raise FedqError(f"{folder} was recorded by a newer fedq.", "Upgrade fedq.")
    return record.mode


def write_log(path: Path, lines: Iterable[Mapping[str, Any]]) -> None:
    rewrite_log(path, (msgspec.json.encode(line) + b"\n" for line in lines))
