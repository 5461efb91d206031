"""`fedq gwas`."""

from pathlib import Path
from typing import Annotated

import typer

from fedq.errors import FedqError

app = typer.Typer()
gwas = typer.Typer(
    help="Prepare for a genome-wide association study.\n\nExample: fedq gwas check cohort.tsv.gz",
    no_args_is_help=True,
)
app.add_typer(gwas, name="gwas")


@gwas.command()
def check(
    path: Annotated[Path, typer.Argument(help="Summary statistics, or a folder of genotypes.")],
    job: Annotated[
        Path | None, typer.Option(help="Apply this job's settings. Genotypes need it.")
    ] = None,
    dropped: Annotated[
        Path | None, typer.Option(help="List the dropped variants in this file.")
    ] = None,
) -> None:
    """Show how a site's data will be read. Nothing leaves this machine.

    Example: fedq gwas check cohort.tsv.gz --job meta.toml --dropped dropped.tsv
    """
    from fedq.gwas.check import describe_genotypes, describe_sumstats
    from fedq.gwas.settings import GwasTask, MetaTask
    from fedq.job import Job, read_job

    if job is None and path.is_dir():
        raise FedqError(f"{path} is a folder.", "To check genotypes, name their job with --job.")
    inputs = path.iterdir() if path.is_dir() else [path]
    if dropped and dropped.exists() and any(map(dropped.samefile, inputs)):
        raise FedqError(f"--dropped would overwrite {dropped}.", "Name another file.")
    settings = Job(MetaTask()) if job is None else read_job(job)
    if isinstance(settings.task, MetaTask):
        print(describe_sumstats(path, settings.task, dropped))
    elif isinstance(settings.task, GwasTask):
        print(describe_genotypes(path, settings.task, dropped))
    else:
        raise FedqError(f"{job} is a `{settings.kind}` job.", "Name a `gwas-meta` or `gwas` job.")
