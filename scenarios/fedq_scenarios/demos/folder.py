"""A demo's folder. A demo replaces what an earlier one wrote there, and nothing else."""

import shutil
from pathlib import Path

from fedq.errors import FedqError
from fedq.provisioning.documents import Document
from fedq.provisioning.files import exclusively, read_document, write_document

_MARK = "demo.json"
_FOLDERS = ("cohorts", "parties", "state")
_FILES = (
    *("model.safetensors", "results.tsv", "report.html", "status.json", "summary.json"),
    *("ledger.jsonl", "losses.jsonl", "metrics.jsonl", "timeline.jsonl"),
)


def start_afresh(out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    busy = FedqError(f"Another fedq is using {out}.", "Wait for it, or give a new --out.")
    with exclusively(out, busy):
        if (out / _MARK).exists():
            read_document(out / _MARK, Document, "a demo's mark")
        elif any(out.iterdir()):
            raise FedqError(f"{out} holds files that no demo wrote.", "Give a new --out.")
        write_document(out / _MARK, Document())
        for name in _FOLDERS:
            if (out / name).exists():
                shutil.rmtree(out / name)
        for name in _FILES:
            (out / name).unlink(missing_ok=True)
