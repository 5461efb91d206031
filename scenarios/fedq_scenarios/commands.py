"""`fedq scenario`."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer()
scenario = typer.Typer(no_args_is_help=True)
app.add_typer(
    scenario,
    name="scenario",
    help="Try a federation on bad links and crashes.\n\nExample: fedq scenario list",
)

Source = Annotated[
    str, typer.Argument(metavar="NAME|FILE.toml", help="From the library, or yours.")
]
Seed = Annotated[int | None, typer.Option(min=0, help="Instead of the scenario's own seed.")]


@scenario.command("list")
def list_library() -> None:
    """Show the library of scenarios.

    Example: fedq scenario list
    """
    from fedq.settings import read_toml
    from fedq_scenarios.scenario import library

    for name, path in library().items():
        print(f"{name:<23} {read_toml(path)['description']}")


@scenario.command()
def show(name: Annotated[str, typer.Argument(help="A scenario in the library.")]) -> None:
    """Print a library scenario, to start your own from.

    Example: fedq scenario show nightly-windows > mine.toml
    """
    from fedq_scenarios.scenario import locate

    print(locate(name).read_text(encoding="utf-8"), end="")


@scenario.command()
def run(
    source: Source,
    out: Annotated[Path, typer.Option(help="The folder for the results.")],
    seed: Seed = None,
    live: Annotated[bool, typer.Option("--live", help="Real processes and a real broker.")] = False,
    speed: Annotated[
        float | None, typer.Option(min=0.01, help="With --live: scenario seconds in each real one.")
    ] = None,
) -> None:
    """Run a scenario in virtual time, or live. It fails if an expectation is not met.

    Example: fedq scenario run never-online-together --out trial
    """
    from fedq_aggregator.outcome import describe_outcome
    from fedq_scenarios.api import run_scenario

    outcome = run_scenario(source, out, seed=seed, live=live, speed=speed)
    summary = outcome.summary
    endings = {"done": "The job ended", "failed": "The job failed", "unfinished": "Time ran out"}
    print(f"{endings[summary['state']]} after {summary['time_s']:,.0f} s.")
    if summary["model_sha256"] or summary["state"] == "done":
        print(describe_outcome(summary, out))
    if summary["epsilon"] and not live:
        print("A simulation's noise follows from its seed, so this model is not private.")
    if outcome.loss is not None:
        print(f"Loss on all the sites' data: {outcome.loss:.4f}.")
    print(f"`fedq report {out}` draws it.")
    if outcome.unmet:
        sys.exit("\n".join(f"error: {line}" for line in outcome.unmet))


@scenario.command()
def replay(folder: Annotated[Path, typer.Argument(metavar="DIR")]) -> None:
    """Reproduce a recorded run, or name the first event that differs.

    Example: fedq scenario replay trial
    """
    from fedq_scenarios.api import replay_run

    print(f"Reproduced {replay_run(folder)}.")


@scenario.command()
def sweep(
    runs: Annotated[int, typer.Option(min=1, max=10**7, help="How many schedules.")] = 200,
    seed: Annotated[int, typer.Option(min=0, help="The first schedule's number.")] = 0,
) -> None:
    """Check random federations under random faults. A failure prints its scenario file.

    Example: fedq scenario sweep --runs 200
    """
    import time

    from fedq_scenarios.progress import progress_bar
    from fedq_scenarios.simulator import sweep as sweeper

    began_s = time.monotonic()
    processes = min(os.cpu_count() or 1, 1 + runs // 50)
    with progress_bar("Sweeping", runs) as show_done:
        for done, failure in enumerate(sweeper.sweep(range(seed, seed + runs), processes), 1):
            show_done(done)
            if failure:
                break
    if failure:
        print(failure.scenario)
        sys.exit(
            f"error: schedule {failure.seed} failed: {failure.cause}\n"
            "Save the scenario above to a file; `fedq scenario run` reproduces it."
        )
    print(
        f"{runs:,} schedules passed, at {60 * runs / (time.monotonic() - began_s):,.0f} a minute."
    )


@scenario.command()
def compare(
    source: Source,
    seed: Seed = None,
    rounds: Annotated[
        int, typer.Option(min=1, help="The target is the loss after this many rounds of FedAvg.")
    ] = 50,
    target_loss: Annotated[float | None, typer.Option(help="A target of your own.")] = None,
    json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Run a scenario under fedq, synchronous FedAvg and FedBuff.

    Example: fedq scenario compare label-skew --seed 3
    """
    import tempfile

    import msgspec

    from fedq_scenarios.api import load_scenario
    from fedq_scenarios.simulator import race

    with tempfile.TemporaryDirectory() as folder:
        found = race.compare(load_scenario(source, seed), Path(folder), rounds, target_loss)
    if json:
        print(msgspec.json.encode(found).decode())
        return
    print(f"Target loss: {found.target_loss:.4f}")
    print(f"{'Method':<35}{'Time to target':>16}{'Final loss':>12}{'Worst site':>12}")
    for row in found.rows:
        time = "not reached" if row.time_to_target_s is None else f"{row.time_to_target_s:,.0f} s"
        print(f"{row.method:<35}{time:>16}{row.final_loss:>12.4f}{row.worst_site_loss:>12.4f}")
