"""Small files that are replaced whole, and JSON documents that carry a format version."""

import fcntl
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import msgspec

from fedq.errors import FedqError

FORMAT = 1
MAX_DOCUMENT_BYTES = 64 << 20
T = TypeVar("T")


class _Versioned(msgspec.Struct):
    format: int


def write_file(path: Path, content: bytes, *, private: bool = False) -> None:
    """All or nothing. A file that would not change is left alone, so no service restarts."""
    if path.exists() and path.read_bytes() == content:
        return
    path.parent.mkdir(0o700 if private else 0o777, parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    with os.fdopen(descriptor, "wb") as file:
        os.fchmod(descriptor, 0o600 if private else 0o644)
        if os.geteuid() == 0:  # A command run with sudo must not lock the service's account out.
            owner = path.parent.stat()
            os.fchown(descriptor, owner.st_uid, owner.st_gid)
        file.write(content)
        file.flush()
        os.fsync(descriptor)
    Path(draft).replace(path)


def read_secret(path: Path) -> bytes:
    if path.stat().st_mode & 0o077:
        raise FedqError(f"Others than its owner can open {path}.", f"Run `chmod 600 {path}`.")
    return path.read_bytes()


def write_document(path: Path, document: msgspec.Struct) -> None:
    write_file(path, msgspec.json.format(msgspec.json.encode(document)) + b"\n")


def check_format(found: int, path: Path) -> None:
    if found > FORMAT:
        raise FedqError(
            f"{path} has format {found}, and this fedq reads up to {FORMAT}.", "Upgrade fedq."
        )


def read_document(path: Path, kind: type[T], what: str) -> T:
    """`what` names the kind in errors, such as "a site's card"."""
    with path.open("rb") as file:
        raw = file.read(MAX_DOCUMENT_BYTES + 1)
    if len(raw) > MAX_DOCUMENT_BYTES:
        raise FedqError(f"{path} is over the limit of {MAX_DOCUMENT_BYTES >> 20} MiB.")
    try:
        text = raw.decode(json.detect_encoding(raw))
        check_format(msgspec.json.decode(text, type=_Versioned).format, path)
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise FedqError(
            f"{path} is not {what}: {error}.", "Use the file exactly as fedq wrote it."
        ) from None


@contextmanager
def exclusively(folder: Path, busy: FedqError | None = None) -> Iterator[None]:
    """One process at a time in `folder`. With `busy`, raise that instead of waiting."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (fcntl.LOCK_NB if busy else 0))
        except BlockingIOError as error:
            raise busy or error from None
        yield
    finally:
        os.close(descriptor)
