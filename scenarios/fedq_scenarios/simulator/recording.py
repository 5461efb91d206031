"""Running a scenario into a folder, and running it again to see that nothing differs."""

import gzip
import hashlib
import tempfile
import zlib
from collections.abc import Callable, Iterator
from itertools import zip_longest
from pathlib import Path

import msgspec

from fedq.errors import FedqError
from fedq.protocol.node import Array, Effects, Event
from fedq.runtime.exports import rewrite_log
from fedq_aggregator.results import LOGS, Results, SavedModel
from fedq_scenarios.outcome import SCENARIO, TRACE, Outcome, conclude, prepare_folder, write_log
from fedq_scenarios.scenario import AGGREGATOR, Scenario, read_scenario
from fedq_scenarios.scores import scorer
from fedq_scenarios.simulator.simulation import Hooks, Simulation

_CURVE_POINTS = 128
_CURVE_BYTES = 256 << 20


class Curve:
    """Evenly spaced versions of the model, thinned as the run goes on."""

    def __init__(self) -> None:
        self.points: list[tuple[float, int, Array]] = []
        self._every = 1

    def add(self, time_s: float, version: int, values: Array) -> None:
        if version % self._every == 0:
            self.points.append((time_s, version, values))
        if len(self.points) > max(2, min(_CURVE_POINTS, _CURVE_BYTES // values.nbytes)):
            self._every *= 2
            self.points = [point for point in self.points if point[1] % self._every == 0]


def simulate(
    scenario: Scenario, out: Path, on_time: Callable[[float], None] = lambda _: None
) -> Outcome:
    prepare_folder(out, scenario, "simulated")
    curve = Curve()
    with gzip.open(out / TRACE, "wt", compresslevel=1, encoding="utf-8") as trace:

        def record(now: float, party: str, event: Event | None, effects: Effects) -> None:
            what = type(event).__name__.lower() if event else "timer"
            trace.write(f"{now:.6f}\t{party}\t{what}\t{effects.digest().hex()}\n")

        simulation = Simulation(scenario, out, Hooks(record, curve.add))
        for part in range(1, 101):
            simulation.run(scenario.duration_s * part / 100)
            on_time(simulation.clock.now)
    results = Results.of(simulation.settled_aggregator())
    results.write(out)
    for name in LOGS:
        rewrite_log(out / f"{name}.jsonl", simulation.aggregator.store.logs[name])
    loss = _write_losses(simulation, results, curve, out)
    errors = dict(simulation.history.errors)
    if (node := simulation.aggregator.node) and node.ending and node.ending.error:
        errors[AGGREGATOR] = str(node.ending.error)
    return conclude(out, scenario.expect, simulation.history.incidents, loss, errors)


def _write_losses(
    simulation: Simulation, results: Results, curve: Curve, out: Path
) -> float | None:
    model: SavedModel | None = results.model
    if model is None or not (score := scorer(simulation.scenario, simulation.data, model.metadata)):
        return None
    if curve.points[-1][1] != (version := results.summary["version"]):
        curve.points.append((simulation.log("ledger")[-1]["time_s"], version, model.values))
    lines = [
        {"version": version, "time_s": time_s, **score(model.layout.split(values))._asdict()}
        for time_s, version, values in curve.points
    ]
    write_log(out / "losses.jsonl", lines)
    return float(lines[-1]["loss"])


def replay(folder: Path) -> str:
    """Returns what was reproduced, or raises with the first thing that was not."""
    scenario = read_scenario(folder / SCENARIO)
    with tempfile.TemporaryDirectory() as scratch:
        again = simulate(scenario, Path(scratch))
        events = compare_lines("event", _trace(folder), _trace(again.folder))
        return f"{events:,} events, " + compare_results(folder, again.folder)


def compare_results(recorded: Path, replayed: Path) -> str:
    ledgers = (
        (each / "ledger.jsonl").read_text("utf-8", "replace") for each in (recorded, replayed)
    )
    lines = compare_lines("ledger line", *(iter(ledger.splitlines()) for ledger in ledgers))
    name = "model.safetensors" if (replayed / "model.safetensors").exists() else "results.tsv"
    if not (replayed / name).exists():
        return f"{lines:,} ledger lines"
    hashes = [
        hashlib.sha256((each / name).read_bytes()).hexdigest() for each in (recorded, replayed)
    ]
    if hashes[0] != hashes[1]:
        raise FedqError(f"{name} differs: recorded {hashes[0]}, replayed {hashes[1]}.")
    if name != "results.tsv" and _stated_hash(recorded) != hashes[1]:
        raise FedqError(f"summary.json differs: its model_sha256 is not {hashes[1]}.")
    return f"{lines:,} ledger lines and {name} with SHA-256 {hashes[1]}"


def _stated_hash(folder: Path) -> object:
    try:
        return msgspec.json.decode((folder / "summary.json").read_bytes(), type=dict).get(
            "model_sha256"
        )
    except msgspec.DecodeError:
        return None


def _trace(folder: Path) -> Iterator[str]:
    try:
        with gzip.open(folder / TRACE, "rt", encoding="utf-8") as lines:
            for line in lines:
                time_s, party, what, digest = line.split()
                yield f"at {time_s} s, {party}: {what}, with effects {digest}"
    except (EOFError, ValueError, gzip.BadGzipFile, zlib.error):
        raise FedqError(f"{folder / TRACE} is damaged.") from None


def compare_lines(what: str, recorded: Iterator[str], replayed: Iterator[str]) -> int:
    count = 0
    for count, (then, now) in enumerate(zip_longest(recorded, replayed, fillvalue="nothing"), 1):
        if then != now:
            raise FedqError(
                f"The replay differs at {what} {count}.\n  recorded: {then}\n  replayed: {now}",
                "A replay needs the same scenario, data, fedq and numerical libraries.",
            )
    return count
