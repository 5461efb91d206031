"""`fedq report`."""

from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer()


@app.command()
def report(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="The --out folder of a job or a scenario.")
    ],
) -> None:
    """Draw a run, finished or not, as one page: DIR/report.html.

    Example: fedq report results
    """
    from fedq_aggregator.report import write_report

    print(write_report(folder))
