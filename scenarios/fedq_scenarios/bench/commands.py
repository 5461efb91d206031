"""`fedq bench`. Each command prints one JSON object."""

import json
import tempfile
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

app = typer.Typer()
bench = typer.Typer(no_args_is_help=True)
app.add_typer(
    bench,
    name="bench",
    help="Time fedq, beside a peer in the same run.\n\nExample: fedq bench updates",
)

Sites = Annotated[int, typer.Option(min=3, max=1000, help="Each is a process.")]
Variants = Annotated[int, typer.Option(min=1, help="In each site's file.")]


def _show(figures: dict[str, Any]) -> None:
    short = {k: float(f"{v:.4g}") if isinstance(v, float) else v for k, v in figures.items()}
    print(json.dumps(short, indent=2))


@bench.command()
def updates(
    sites: Sites = 10,
    parameters: Annotated[int, typer.Option(min=1, help="In the model.")] = 1_000_000,
    bits: Annotated[Literal["32", "16", "8"], typer.Option(help="As groups.bits.")] = "32",
    passes: Annotated[int | None, typer.Option(min=3, help="Updates from each site.")] = None,
    flower: Annotated[
        Path | None, typer.Option(metavar="PYTHON", help="A Python that has flwr, to time it too.")
    ] = None,
    secagg: Annotated[bool, typer.Option(help="Also time Flower's SecAgg+ computation.")] = False,
) -> None:
    """Seconds for one update from every site, with real processes and a real broker.

    Example: fedq bench updates --sites 10 --parameters 1000000 --flower flower/bin/python
    """
    from fedq_scenarios.bench.updates import measure, measure_flower, passes_for

    passes = passes or passes_for(sites, parameters)
    with tempfile.TemporaryDirectory() as folder:
        figures = measure(sites, parameters, int(bits), passes, Path(folder))
    if flower:
        plain = measure_flower(flower, "plain", sites, parameters, passes)
        figures["flower_plain_seconds"] = plain["seconds"]
        figures["times_faster_than_plain"] = plain["seconds"] / figures["seconds"]
        figures["flower_server_peak_mb"] = plain["server_peak_mb"]
        figures["times_less_memory"] = plain["server_peak_mb"] / figures["aggregator_peak_mb"]
    if flower and secagg:
        secure = measure_flower(flower, "secure", sites, parameters, min(passes, 5))
        figures["flower_secagg_seconds"] = secure["seconds"]
        figures["times_faster_than_secagg"] = secure["seconds"] / figures["seconds"]
    _show(figures)


@bench.command()
def meta(sites: Sites = 5, variants: Variants = 1_000_000) -> None:
    """A whole meta-analysis, beside PLINK 1.9's.

    Example: fedq bench meta --sites 5 --variants 1000000
    """
    from fedq_scenarios.bench.meta_peer import measure

    with tempfile.TemporaryDirectory() as folder:
        _show(measure(sites, variants, Path(folder)))


@bench.command()
def regression(
    model: Annotated[Literal["linear", "logistic"], typer.Option(help="Of the trait.")] = "linear",
    samples: Annotated[int, typer.Option(min=1, help="Over all sites.")] = 10_000,
    variants: Variants = 50_000,
) -> None:
    """A whole pooled GWAS over three sites, beside plink2's on the pooled genotypes.

    Example: fedq bench regression --model logistic
    """
    from fedq_scenarios.bench.regression_peer import measure

    with tempfile.TemporaryDirectory() as folder:
        _show(measure(model, samples, variants, Path(folder)))


@bench.command("dp-sgd")
def dp_sgd(
    rows: Annotated[int, typer.Option(min=1, help="In the table.")] = 20_000,
    features: Annotated[int, typer.Option(min=1, help="In each row.")] = 1000,
    batch: Annotated[int, typer.Option(min=1, help="Rows in a step, on average.")] = 256,
) -> None:
    """An epoch of private logistic regression, beside Opacus's.

    Example: fedq bench dp-sgd --rows 20000 --features 1000
    """
    from fedq_scenarios.bench.opacus_peer import measure

    _show(measure(rows, features, batch))
