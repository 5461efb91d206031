"""Commands that take either role's folder. The roles are found by `fedq.roles` entry points."""

import contextlib
import sys
import time
from pathlib import Path
from typing import Annotated, Any

import typer

app = typer.Typer()


def _role(folder: Path) -> Any:
    """A module with `party(folder)`, `status_of(folder)` and `lines(status)`."""
    from importlib.metadata import entry_points

    from fedq.errors import FedqError

    # Each is named after a file that marks its folders.
    for entry in sorted(entry_points(group="fedq.roles"), key=lambda entry: entry.name):
        if (folder / entry.name).exists():
            return entry.load()
    if (folder / "run.json").exists():
        raise FedqError(f"{folder} holds a scenario's results.", "`fedq report` draws them.")
    raise FedqError(
        f"{folder} is not the folder of a federation, a site or a job.",
        "Name one that `fedq init` or `fedq site init` made, or a job's --out.",
    )


@app.command()
def status(
    folder: Annotated[
        Path, typer.Argument(metavar="FED|SITE|DIR", help="A party's folder, or a job's --out.")
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    once: Annotated[bool, typer.Option("--once", help="Do not stay live on a terminal.")] = False,
) -> None:
    """Show where a job stands, and why nothing is landing.

    Example: fedq status fed
    """
    import json

    def text() -> str:
        # An error may quote a job's names, which the coordinator wrote.
        lines = "\n".join(role.lines(role.status_of(folder)))
        return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in lines)

    role = _role(folder)
    if as_json:
        print(json.dumps(role.status_of(folder), indent=2))
    elif once or not sys.stdout.isatty():
        print(text())
    else:
        from rich.live import Live
        from rich.text import Text

        with contextlib.suppress(KeyboardInterrupt), Live(auto_refresh=False) as live:
            while True:
                live.update(Text(text()), refresh=True)
                time.sleep(1)


@app.command()
def check(
    folder: Annotated[Path, typer.Argument(metavar="FED|SITE", help="A party's folder.")],
) -> None:
    """Test the way to the broker, one step at a time.

    The steps: expiry, name, port, certificate, login, ACL and packet size.

    Example: fedq check north
    """
    from fedq.provisioning.check import check_connection

    def passed(step: str, found: str) -> None:
        print(f"ok  {step:12}{found}", flush=True)

    role = _role(folder)
    found = role.status_of(folder)
    check_connection(role.party(folder), passed, in_use=found["running"] and found["connected"])
