"""Where a replay first differs from the recorded run."""

import hashlib
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path

from fedq.errors import FedqError


def compare_lines(what: str, recorded: Iterator[str], replayed: Iterator[str]) -> int:
    count = 0
    for count, (then, now) in enumerate(zip_longest(recorded, replayed, fillvalue="nothing"), 1):
        if then != now:
            raise FedqError(
                f"The replay differs at {what} {count}.\n  recorded: {then}\n  replayed: {now}",
                "A replay needs the same scenario, data, fedq and numerical libraries.",
            )
    return count


def compare_results(recorded: Path, replayed: Path) -> str:
    ledgers = (
        (each / "ledger.jsonl").read_text("utf-8", "replace") for each in (recorded, replayed)
    )
    lines = compare_lines("ledger line", *(iter(ledger.splitlines()) for ledger in ledgers))
    name = "model.safetensors" if (replayed / "model.safetensors").exists() else "results.tsv"
    if not (replayed / name).exists():
        return f"{lines:,} ledger lines"
    hashes = [
        hashlib.sha256((each / name).read_bytes()).hexdigest() for each in (recorded, replayed)
    ]
    if hashes[0] != hashes[1]:
        raise FedqError(f"{name} differs: recorded {hashes[0]}, replayed {hashes[1]}.")
    if name != "results.tsv" and hashes[1].encode() not in (recorded / "summary.json").read_bytes():
        raise FedqError(f"summary.json differs: its model_sha256 is not {hashes[1]}.")
    return f"{lines:,} ledger lines and {name} with SHA-256 {hashes[1]}"
