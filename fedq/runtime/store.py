"""Durable state: facts in SQLite, large values in files beside it. A commit is all or nothing.

A large value is written and synced to a file that no committed row names, and only then is its
row committed. Files are reused, since syncing one that already has its blocks is far quicker.
"""

import os
import sqlite3
import threading
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
import numpy as np
from xxhash import xxh3_128_digest

from fedq.errors import FedqError
from fedq.protocol.node import Array, Commit

STATE_VERSION = 2
_INLINE_BYTES = 128 << 10
_SPARE_FILES = 5  # As many as a site frees when it writes its memory.
_SCHEMA = """
CREATE TABLE IF NOT EXISTS facts (
    key TEXT PRIMARY KEY, form TEXT, hash BLOB NOT NULL, file INTEGER, value BLOB
);
CREATE TABLE IF NOT EXISTS lines (number INTEGER PRIMARY KEY, log TEXT NOT NULL, line BLOB);
"""


class Store:
    """One process at a time may hold a folder. Its threads may all read."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._lock = threading.RLock()
        with self._explained():
            self._db = sqlite3.connect(
                folder / "state.db", timeout=2, isolation_level=None, check_same_thread=False
            )
            try:
                self._open()
            except BaseException:
                self._db.close()
                raise

    def __enter__(self) -> "Store":
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._trim_spares(0)
            self._db.close()

    def _open(self) -> None:
        # SQLite's exclusive lock is the folder's lock; the system drops it when we die.
        self._db.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT;")
        (version,) = self._db.execute("PRAGMA user_version").fetchone()
        if version > STATE_VERSION:
            raise FedqError(f"{self.folder} was written by a newer fedq.", "Upgrade fedq.")
        self._db.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON;"
            "PRAGMA fullfsync = ON;"  # On macOS, a plain fsync stops at the drive's cache.
            f"PRAGMA wal_autocheckpoint = 256; {_SCHEMA} PRAGMA user_version = {STATE_VERSION};"
        )
        self._files = dict(self._db.execute("SELECT key, file FROM facts WHERE file IS NOT NULL"))
        self._spares: dict[int, int] = {}  # Sizes, by file.
        self._last_file = max(self._files.values(), default=0)
        for path in set(self.folder.glob("*.bin")) - set(map(self._path, self._files.values())):
            path.unlink()

    def keys(self, prefix: str) -> list[str]:
        query = "SELECT key FROM facts WHERE key >= ? AND key < ? ORDER BY key"
        with self._explained():
            return [key for (key,) in self._db.execute(query, (prefix, prefix + "\U0010ffff"))]

    def record(self, key: str) -> bytes | None:
        found, content = self._read(key)
        if found and content is None:
            raise self._damaged()
        return None if content is None else content.tobytes()

    def array(self, key: str) -> Array | None:
        return self._read(key)[1]

    def lines(self, log: str) -> Generator[bytes, None, None]:
        with self._explained():
            query = "SELECT line FROM lines WHERE log = ? ORDER BY number"
            yield from (line for (line,) in self._db.execute(query, (log,)))

    def commit(self, commit: Commit) -> None:
        with self._explained():
            rows = [self._row(key, v) for key, v in commit.writes.items() if v is not None]
            deleted = [(key,) for key, value in commit.writes.items() if value is None]
            with self._db:
                self._db.execute("BEGIN")
                self._db.executemany("DELETE FROM facts WHERE key = ?", deleted)
                self._db.executemany("REPLACE INTO facts VALUES (?, ?, ?, ?, ?)", rows)
                self._db.executemany("INSERT INTO lines (log, line) VALUES (?, ?)", commit.lines)
            for key in commit.writes:
                if (file := self._files.pop(key, None)) and self._path(file).exists():
                    self._spares[file] = self._path(file).stat().st_size
            self._files |= {key: file for key, _, _, file, _ in rows if file}
            self._trim_spares(_SPARE_FILES)

    def scrub(self) -> None:
        """Deleted values linger in spare files and in SQLite's write-ahead log. Remove both."""
        with self._explained():
            self._trim_spares(0)
            self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def _row(
        self, key: str, value: bytes | Array
    ) -> tuple[str, str | None, bytes, int | None, memoryview | None]:
        form = None
        if isinstance(value, np.ndarray):
            form = msgspec.json.encode((value.dtype.str, value.shape)).decode()
        content = np.frombuffer(value, np.uint8)
        if content.size <= _INLINE_BYTES:
            return key, form, xxh3_128_digest(content.data), None, content.data
        return key, form, xxh3_128_digest(content.data), self._write_file(content), None

    def _write_file(self, content: Array) -> int:
        spare = next((file for file, size in self._spares.items() if size == content.size), None)
        if spare:
            del self._spares[spare]
        else:
            self._last_file += 1
        with self._path(spare or self._last_file).open("r+b" if spare else "wb") as file:
            file.write(content.data)
            file.flush()
            getattr(os, "fdatasync", os.fsync)(file.fileno())
        if not spare:
            sync_folder(self.folder)
        return spare or self._last_file

    def _read(self, key: str) -> tuple[bool, Array | None]:
        with self._explained():
            query = "SELECT form, hash, file, value FROM facts WHERE key = ?"
            if (row := self._db.execute(query, (key,)).fetchone()) is None:
                return False, None
            form, expected, file, value = row
            if file and not self._path(file).exists():
                return True, None
            content = (
                np.fromfile(self._path(file), np.uint8)
                if file
                else np.frombuffer(bytearray(value), np.uint8)
            )
        if xxh3_128_digest(content.data) != expected:
            return True, None
        if form is None:
            return True, content
        dtype, shape = msgspec.json.decode(form)
        return True, content.view(dtype).reshape(shape)

    def _trim_spares(self, most: int) -> None:
        for file in list(self._spares)[: max(len(self._spares) - most, 0)]:
            del self._spares[file]
            self._path(file).unlink(missing_ok=True)

    def _path(self, file: int) -> Path:
        return self.folder / f"{file}.bin"

    def _damaged(self) -> FedqError:
        return FedqError(
            f"The state in {self.folder} is damaged.",
            "Restore that folder from a backup. A site may also move it away and start afresh: "
            "the aggregator gives it back its privacy ledger.",
        )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except (sqlite3.DatabaseError, OSError) as error:
            code = getattr(error, "sqlite_errorname", "")
            if code.startswith("SQLITE_BUSY"):
                raise FedqError(
                    f"Another fedq process is using {self.folder}.", "Stop that one first."
                ) from None
            if code.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
                raise self._damaged() from None
            why = getattr(error, "strerror", None) or error
            raise FedqError(
                f"Cannot use the state in {self.folder}: {why}.",
                "Check that the disk has room, then start again. Nothing stored has been lost.",
            ) from None


def sync_folder(folder: Path) -> None:
    """Make a new file's name durable. Windows has no such call, and needs none."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
