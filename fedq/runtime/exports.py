"""Files for people and scripts. They are copies of the state, so a crash can only delay them."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

STATUS_VERSION = 1
# A status file that is older than this belongs to a process that has died.
STATUS_LIFE_S = 6.0


def replace_file(path: Path, write: Callable[[Path], object]) -> None:
    """A reader sees the old file or the new one, never half."""
    draft = path.with_name(f".{path.name}.draft")
    write(draft)
    draft.replace(path)


def write_json(path: Path, value: Any) -> None:
    text = msgspec.json.format(msgspec.json.encode(value)) + b"\n"
    replace_file(path, lambda draft: draft.write_bytes(text))


def write_status(path: Path, view: Mapping[str, Any], **more: Any) -> None:
    write_json(
        path,
        {"format": STATUS_VERSION, "pid": os.getpid(), "updated_s": time.time(), **view, **more},
    )


def rewrite_log(path: Path, lines: Iterable[bytes]) -> None:
    def write(draft: Path) -> None:
        with draft.open("wb") as file:
            file.writelines(lines)

    replace_file(path, write)


def set_aside_if_ahead(path: Path, lines: Iterator[bytes]) -> None:
    """Keep a log that holds more than `lines`, as it does once the state has been restored."""
    if path.exists():
        with path.open("rb") as file:
            ahead = not all(next(lines, b"").startswith(line) for line in file)
        if ahead:
            path.rename(path.with_stem(f"{path.stem}-until-{path.stat().st_mtime_ns}"))


def read_log(path: Path) -> list[dict[str, Any]]:
    """Its whole lines: the last may be in the middle of being written."""
    with path.open("rb") as file:
        return [msgspec.json.decode(line) for line in file if line.endswith(b"\n")]
