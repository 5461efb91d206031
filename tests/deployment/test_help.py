import re
import shlex
import subprocess
import sys

import pytest
import typer

from fedq.cli import build_app


def walk(command, path):
    yield path, command
    for name, below in getattr(command, "commands", {}).items():
        yield from walk(below, f"{path} {name}")


COMMANDS = dict(walk(typer.main.get_command(build_app()), "fedq"))


@pytest.mark.parametrize("path", COMMANDS)
def test_every_command_has_an_example_that_parses(path):
    examples = re.findall(r"^(?:Example:)? +(fedq [^>\n]*)", COMMANDS[path].help, re.M)
    assert examples
    for example in examples:
        assert f"{example} ".startswith(f"{path} ")
        named = max((each for each in COMMANDS if f"{example} ".startswith(f"{each} ")), key=len)
        COMMANDS[named].make_context(named, shlex.split(example.removeprefix(named)))


def test_help_imports_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "fedq", "--help"]
    said = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in said.splitlines()}
    assert "typer" in imported
    assert not imported & {"numpy", "msgspec", "structlog", "rich", "asyncio", "cryptography"}


def test_no_summary_is_cut_short():
    assert (
        "..."
        not in subprocess.check_output(
            [sys.executable, "-m", "fedq", "--help"], text=True
        ).partition("Commands:")[2]
    )
