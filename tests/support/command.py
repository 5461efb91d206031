"""Runs the installed command."""

import subprocess
import sys
from pathlib import Path

FEDQ = str(Path(sys.executable).with_name("fedq"))


def fedq(*arguments, ok=True, timeout=240, **options):
    done = subprocess.run(
        [FEDQ, *map(str, arguments)], capture_output=True, text=True, timeout=timeout, **options
    )
    assert (done.returncode == 0) == ok, done.stdout + done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done
