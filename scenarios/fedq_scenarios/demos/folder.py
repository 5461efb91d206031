"""A demo's folder. A demo replaces what an earlier one wrote there, and nothing else."""

from pathlib import Path

from fedq.errors import FedqError
from fedq.provisioning.documents import Document
from fedq.provisioning.files import read_document, write_document
from fedq_scenarios.out_folder import holding, remove_results

_MARK = "demo.json"


def start_afresh(out: Path) -> None:
    with holding(out):
        if (out / _MARK).exists():
            read_document(out / _MARK, Document, "a demo's mark")
        elif any(out.iterdir()):
            raise FedqError(f"{out} holds files that no demo wrote.", "Give a new --out.")
        write_document(out / _MARK, Document())
        remove_results(out, "cohorts", "parties", "state")
