"""The `--out` folder, as `fedq run`, scenarios and demos all use it."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedq.errors import FedqError
from fedq.provisioning.files import exclusively

RESULTS = (
    *("model.safetensors", "results.tsv", "report.html", "status.json", "summary.json"),
    *("incidents.jsonl", "ledger.jsonl", "losses.jsonl", "metrics.jsonl", "timeline.jsonl"),
)


@contextmanager
def holding(out: Path) -> Iterator[None]:
    out.mkdir(parents=True, exist_ok=True)
    busy = FedqError(f"Another fedq is using {out}.", "Wait for it, or give a new --out.")
    with exclusively(out, busy):
        yield


def remove_results(out: Path, *others: str) -> None:
    """And the other files or folders that are named. Of a link, only the link goes."""
    for path in (out / name for name in (*others, *RESULTS)):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
