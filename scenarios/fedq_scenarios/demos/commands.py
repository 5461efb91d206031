"""`fedq demo`."""

import signal
from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer()
demo = typer.Typer()
app.add_typer(demo, name="demo")

Out = Annotated[
    Path, typer.Option(metavar="DIR", help="Gets the data and results, replacing this demo's last.")
]


@demo.callback(invoke_without_command=True)
def training(context: typer.Context, out: Out = Path("fedq-demo")) -> None:
    """Watch six sites train one private model, as real processes.

    Example: fedq demo
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if context.invoked_subcommand is None:
        from fedq_scenarios.demos import training

        training.run(out)
    elif (source := context.get_parameter_source("out")) and source.name != "DEFAULT":
        raise typer.BadParameter("put it after the demo's name: fedq demo gwas --out DIR")


@demo.command("secure-sum")
def secure_sum() -> None:
    """See one masked sum as the broker and aggregator do.

    Example: fedq demo secure-sum
    """
    from fedq_scenarios.demos.secure_sum import story

    story.run()


@demo.command()
def inversion(
    seed: Annotated[int, typer.Option(min=0, help="Another seed gives other people.")] = 0,
) -> None:
    """See what leaks without masks, pods or differential privacy.

    Example: fedq demo inversion
    """
    import logging

    import structlog

    from fedq_scenarios.demos.inversion import story

    # Its sites are tiny on purpose, and the aggregator would warn of that between the tables.
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.ERROR))
    story.run(seed)


@demo.command()
def gwas(out: Out = Path("fedq-demo-gwas")) -> None:
    """Find a variant together that no cohort finds alone.

    Example: fedq demo gwas
    """
    from fedq_scenarios.demos import folder, gwas

    folder.start_afresh(out)
    gwas.run(out)
