"""The `fedq` command. Roles add their commands through the `fedq.commands` entry points.

Command modules import only Typer at the top, so that `fedq --help` stays fast.
"""

import io
import sys
from importlib.metadata import entry_points, version
from typing import Annotated

import typer

from fedq.errors import FedqError


def _show_version(asked: bool) -> None:
    if asked:
        print(f"fedq {version('fedq')}")
        raise typer.Exit


def _options(
    context: typer.Context,
    _version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Asynchronous federated learning and GWAS under secure aggregation, over MQTT.

    Example: fedq demo
    """
    if context.invoked_subcommand != "run":  # Which starts its processes before any import.
        from fedq.logs import configure_logs

        configure_logs()


def build_app() -> typer.Typer:
    # Plain tracebacks only: pretty ones can print local variables, and so patients' values.
    app = typer.Typer(
        add_completion=False,
        context_settings={"max_content_width": 100},
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        callback=_options,
    )
    for entry in sorted(entry_points(group="fedq.commands"), key=lambda entry: entry.name):
        app.add_typer(entry.load())
    return app


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        build_app()(prog_name="fedq")
    except FedqError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        sys.exit(f"error: {where}{error.strerror or error}")
