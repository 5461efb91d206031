"""`fedq predict` and `fedq score-file`."""

import csv
import sys
from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer()

_Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The --out folder of a training job.")]


@app.command()
def predict(
    folder: _Folder,
    data: Annotated[
        Path, typer.Argument(metavar="DATA", help="A table, or a folder of genotypes.")
    ],
) -> None:
    """Apply a trained model to a table, and print a CSV row for each of its rows.

    Example: fedq predict results patients.csv > predictions.csv
    """
    from fedq.tasks.model import load

    columns = load(folder).predict(data)
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows(zip(*(map(_inert, c.tolist()) for c in columns.values()), strict=True))


@app.command()
def score_file(
    folder: _Folder,
    genotypes: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Name variants and alleles as this genotype set does."),
    ] = None,
) -> None:
    """Print a polygenic model's weights for `plink2 --score FILE header`.

    Example: fedq score-file results > weights.tsv
    """
    from fedq.tasks.model import load

    sys.stdout.write(load(folder).score_file(genotypes))


def _inert(value: object) -> object:
    """A label comes from another site's table, and a spreadsheet must not run it as a formula."""
    risky = isinstance(value, str) and value[:1] in "=+-@" and value.strip("+-.0123456789")
    return f"'{value}" if risky else value
