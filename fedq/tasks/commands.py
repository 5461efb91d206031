"""`fedq predict` and `fedq score-file`."""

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
    keep: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="Print this column of DATA too. It can be repeated."),
    ] = None,
) -> None:
    """Print a trained model's prediction for each row of a table.

    Example: fedq predict results patients.csv --keep patient_id > predictions.csv
    """
    from fedq.tasks.model import load
    from fedq.tasks.predictions import write_csv

    write_csv(load(folder).predict(data, keep or ()), sys.stdout)


@app.command()
def score_file(
    folder: _Folder,
    genotypes: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Name variants and alleles as this genotype set does."),
    ] = None,
) -> None:
    """Print a polygenic model's weights.

    They are for `plink2 --score FILE header`.

    Example: fedq score-file results > weights.tsv
    """
    from fedq.tasks.model import load

    sys.stdout.write(load(folder).score_file(genotypes))
