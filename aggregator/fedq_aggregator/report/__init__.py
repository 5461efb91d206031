"""A run as one self-contained HTML page."""

from os import PathLike
from pathlib import Path


def write_report(folder: str | PathLike[str]) -> Path:
    """Writes report.html into the results folder of a job or a scenario, and returns its path."""
    # Imported here, because `fedq --help` imports this package.
    from fedq.runtime.exports import replace_file
    from fedq_aggregator.report.page import page
    from fedq_aggregator.report.records import read_run

    text, path = page(read_run(Path(folder))), Path(folder) / "report.html"
    replace_file(path, lambda draft: draft.write_text(text, encoding="utf-8", errors="replace"))
    return path
