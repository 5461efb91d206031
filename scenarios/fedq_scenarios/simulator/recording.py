"""Running a scenario into a folder, and running it again to see that nothing differs."""

import gzip
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version as installed
from pathlib import Path
from typing import TextIO

from fedq.errors import FedqError
from fedq.protocol.node import Array, Effects, Event
from fedq.runtime.exports import rewrite_log
from fedq_aggregator.results import LOGS, Results
from fedq_scenarios.results.differences import compare_lines, compare_results
from fedq_scenarios.results.folder import SCENARIO, TRACE, fresh_folder
from fedq_scenarios.results.losses import scorer, write_losses
from fedq_scenarios.results.outcome import Outcome, conclude
from fedq_scenarios.scenario import AGGREGATOR, Scenario, read_scenario
from fedq_scenarios.simulator.simulation import Hooks, Simulation

_CURVE_POINTS = 128
_CURVE_BYTES = 256 << 20


class Curve:
    """Evenly spaced versions of the model, thinned as the run goes on."""

    def __init__(self) -> None:
        self.versions: dict[int, Array] = {}
        self._every = 1

    def add(self, _time_s: float, version: int, values: Array) -> None:
        if version % self._every == 0:
            self.versions[version] = values
        if len(self.versions) > max(2, min(_CURVE_POINTS, _CURVE_BYTES // values.nbytes)):
            self._every *= 2
            self.versions = {v: kept for v, kept in self.versions.items() if v % self._every == 0}


def simulate(
    scenario: Scenario, out: Path, on_time: Callable[[float], None] = lambda _: None
) -> Outcome:
    with fresh_folder(out, scenario, "simulated"):
        curve = Curve()
        with gzip.open(out / TRACE, "wt", compresslevel=1, encoding="utf-8") as trace:
            trace.write(f"# {_software()}\n")
            simulation = Simulation(scenario, out, Hooks(partial(_record, trace), curve.add))
            for part in range(1, 101):
                simulation.run(scenario.duration_s * part / 100)
                on_time(simulation.clock.now)
        loss = _export(simulation, curve, out)
        errors = dict(simulation.history.errors)
        if (node := simulation.aggregator.node) and node.ending and node.ending.error:
            errors[AGGREGATOR] = str(node.ending.error)
        return conclude(out, scenario.expect, simulation.history.incidents, loss, errors)


def _software() -> str:
    return f"fedq {installed('fedq')} and NumPy {installed('numpy')}"


def _record(trace: TextIO, now: float, party: str, event: Event | None, effects: Effects) -> None:
    what = type(event).__name__.lower() if event else "timer"
    trace.write(f"{now:.6f}\t{party}\t{what}\t{effects.digest().hex()}\n")


def _export(simulation: Simulation, curve: Curve, out: Path) -> float | None:
    """Returns the loss, where that is known."""
    results = Results.of(simulation.settled_aggregator())
    results.write(out)
    for name in LOGS:
        rewrite_log(out / f"{name}.jsonl", simulation.aggregator.store.logs[name])
    model = results.model
    if model is None or not (score := scorer(simulation.scenario, simulation.data, model.metadata)):
        return None
    versions = curve.versions | {results.summary["version"]: model.values}
    return write_losses(out, score, ((v, model.layout.split(each)) for v, each in versions.items()))


def replay(folder: Path) -> str:
    """Returns what was reproduced, or raises with the first thing that was not."""
    scenario, software = read_scenario(folder / SCENARIO), _recorded_with(folder)
    with tempfile.TemporaryDirectory() as scratch:
        again = simulate(scenario, Path(scratch))
        try:
            events = compare_lines("event", _trace(folder), _trace(again.folder))
            return f"{events:,} events, " + compare_results(folder, again.folder)
        except FedqError as error:
            if software == _software():
                raise
            raise FedqError(
                f"{folder} was recorded with {software}, and this is another version: "
                f"{_software()}.\n{error.cause}",
                "Its results still open. Replay it with that version, or run the scenario again.",
            ) from None


def _recorded_with(folder: Path) -> str:
    with _open_trace(folder) as lines:
        first = lines.readline()
    return first[1:].strip() if first.startswith("#") else "an earlier fedq"


def _trace(folder: Path) -> Iterator[str]:
    with _open_trace(folder) as lines:
        for line in lines:
            if not line.startswith("#"):
                time_s, party, what, digest = line.split()
                yield f"at {time_s} s, {party}: {what}, with effects {digest}"


@contextmanager
def _open_trace(folder: Path) -> Iterator[TextIO]:
    try:
        with gzip.open(folder / TRACE, "rt", encoding="utf-8") as lines:
            yield lines
    except (EOFError, ValueError, gzip.BadGzipFile, zlib.error):
        raise FedqError(f"{folder / TRACE} is damaged.") from None
