"""`fedq compare`."""

from pathlib import Path
from typing import Annotated

import typer

from fedq_scenarios.local.commands import JobFile, Sites, parse_sites

app = typer.Typer()

HOLDOUT = 1 / 3


@app.command()
def compare(
    job_file: JobFile,
    site: Sites,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Gets the run and comparison.json.")],
) -> None:
    """Set a job's model beside local, personalised and pooled ones.

    The job runs on this machine.

    All are scored on held-out rows: a third, unless the job sets evaluation.holdout.

    Example: fedq compare job.toml --site a=a.csv --site b=b.csv --site c=c.csv --out results
    """
    from msgspec.structs import replace

    from fedq.job import read_job, table_task
    from fedq.runtime.exports import write_json
    from fedq.tasks import comparison
    from fedq.tasks.model import load
    from fedq.tasks.schema import FORMAT
    from fedq_scenarios.local import api

    job, sites = read_job(job_file), parse_sites(site)
    table_task(job)  # Refuses any other kind of job before it runs.
    holdout = job.evaluation.holdout or HOLDOUT
    job = replace(job, evaluation=replace(job.evaluation, holdout=holdout))
    failed = api.run(job, sites, out).get("failures", {})
    finished = {name: path for name, path in sites.items() if name not in failed}
    results = comparison.compare(job, load(out), finished)
    write_json(out / "comparison.json", {"format": FORMAT, "sites": results})
    print(comparison.as_markdown(results), end="")
