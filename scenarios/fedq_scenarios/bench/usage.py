"""What processes use. Linux only."""

import re
from contextlib import suppress
from pathlib import Path

import psutil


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
