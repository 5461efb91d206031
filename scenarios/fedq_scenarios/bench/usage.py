"""What processes use. Linux only."""

import os
import re
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil

from fedq.errors import FedqError


def peak_mb(pid: int) -> int:
    """The most memory that it has held; 0 once it is gone."""
    with suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text()):
            return round(int(found[1]) * 1024 / 1e6)
    return 0


def cpu_s(pid: int) -> float:
    with suppress(psutil.Error):
        return float(sum(psutil.Process(pid).cpu_times()[:2]))
    return 0.0


def command_seconds(*command: str | Path, **environment: str) -> float:
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    if done.returncode:
        raise FedqError(f"{command[0]} failed.", (done.stderr or done.stdout)[-2000:])
    return time.perf_counter() - start
