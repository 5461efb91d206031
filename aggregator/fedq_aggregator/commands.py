"""`fedq aggregator`: running jobs on a deployed federation."""

import sys
from pathlib import Path
from typing import Annotated

import typer

aggregator_app = typer.Typer(no_args_is_help=True)
app = typer.Typer()
app.add_typer(
    aggregator_app,
    name="aggregator",
    help="Run a job on a federation.\n\nExample: fedq aggregator run fed job.toml --out results",
)


@aggregator_app.command()
def run(
    folder: Annotated[Path, typer.Argument(metavar="FED", help="The coordinator's folder.")],
    job: Annotated[Path, typer.Argument(metavar="JOB.toml", help="The task and its settings.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Gets the results and the state.")],
    earlier_model: Annotated[
        Path | None, typer.Option("--from", metavar="MODEL", help="Start from this earlier model.")
    ] = None,
    json_logs: Annotated[bool, typer.Option("--json-logs", help="Log JSON lines.")] = False,
) -> None:
    """Run a job to its end. Ctrl-C stops it, and the same command resumes it.

    Example: fedq aggregator run fed job.toml --out results
    """
    from fedq.job import read_job
    from fedq.logs import configure_logs
    from fedq.provisioning.federation import FederationFolder
    from fedq_aggregator.launch import run_job
    from fedq_aggregator.outcome import describe_outcome

    configure_logs(json=json_logs)
    if summary := run_job(FederationFolder(folder), read_job(job), out, earlier_model):
        print(describe_outcome(summary, out))
    else:
        print("Stopped. The same command resumes the job.", file=sys.stderr)
        raise typer.Exit(130)


@aggregator_app.command()
def export(
    out: Annotated[Path, typer.Argument(metavar="DIR", help="A stopped or finished job's --out.")],
    version: Annotated[int | None, typer.Option(help="Left out, the kept ones are listed.")] = None,
    to: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Gets model.safetensors.  [default: DIR/version-N]"),
    ] = None,
) -> None:
    """Write an earlier version of a model, for `fedq predict`.

    Example: fedq aggregator export results --version 12
    """
    from fedq.errors import FedqError
    from fedq.runtime.store import Store
    from fedq_aggregator.results import kept_model, kept_versions

    if not (out / "state").is_dir():
        raise FedqError(f"{out} holds no job.", "Name the folder that was given as --out.")
    with Store(out / "state") as store:
        if version is None:
            print(*kept_versions(store), sep="\n")
            return
        model = kept_model(store, version)
    path = (to or out / f"version-{version}") / "model.safetensors"
    if to and path.exists():
        raise FedqError(f"{path} exists.", "Name another folder with --to.")
    path.parent.mkdir(parents=True, exist_ok=True)
    model.write(path)
    print(f"Wrote {path}: version {version}")
