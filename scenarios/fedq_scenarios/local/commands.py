"""`fedq run`."""

import gc
import os
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer()

JobFile = Annotated[Path, typer.Argument(metavar="JOB.toml", help="The model and its settings.")]
Sites = Annotated[
    list[str], typer.Option(metavar="NAME=PATH", help="A site and its data: once for each.")
]


@app.command()
def run(
    job: JobFile,
    site: Sites,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Gets the results and the state.")],
    broker: Annotated[
        str | None, typer.Option(metavar="URL", help="Use this broker, and start none.")
    ] = None,
    trainer: Annotated[
        str | None, typer.Option(metavar="FILE.py:NAME", help="The model of a `custom` job.")
    ] = None,
    earlier_model: Annotated[
        Path | None, typer.Option("--from", metavar="MODEL", help="Start from this earlier model.")
    ] = None,
    chunk_kib: Annotated[
        int, typer.Option(min=16, max=2048, help="A transfer's pieces, for a new DIR.")
    ] = 512,
    json_logs: Annotated[
        bool, typer.Option("--json-logs", help="Every process's log, as JSON lines on stderr.")
    ] = False,
) -> None:
    """Run a whole federation on this machine. Run again, it resumes.

    Example: fedq run job.toml --site a=a.csv --site b=b.csv --site c=c.csv --out results
    """
    from fedq_scenarios.local import api, nursery

    gc.set_threshold(100_000)  # This process only waits, and collecting would slow its imports.
    nursery.write_whole_lines()
    if json_logs:
        from fedq.logs import configure_logs

        os.environ["FEDQ_LOG"] = "json," + os.environ.get("FEDQ_LOG", "")
        configure_logs()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        summary = api.run(
            job,
            parse_sites(site),
            out,
            trainer=trainer,
            earlier_model=earlier_model,
            broker=broker,
            chunk_kib=chunk_kib,
        )
    except KeyboardInterrupt:
        print("Stopped. The same command resumes the run.", file=sys.stderr)
        raise typer.Exit(130) from None
    from fedq_aggregator.outcome import describe_outcome

    print(describe_outcome(summary, out))
    if summary["epsilon"]:
        print("ε counts this run alone. Any other run on the same data adds to it.")
    gc.freeze()  # Or exiting would spend a tenth of a second on collecting.


def parse_sites(given: list[str]) -> dict[str, Path]:
    from fedq.errors import FedqError

    sites = {}
    for each in given:
        name, _, path = each.partition("=")
        if not path:
            raise FedqError(f"`--site {each}` names no data.", "Write it as --site NAME=PATH.")
        if name in sites:
            raise FedqError(f"Two sites are called {name}.", "Give each a name of its own.")
        sites[name] = Path(path)
    return sites
