"""Where the broker is, and how to prove who we are to it."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Endpoint:
    url: str
    ca: Path | None = None
    certificate: Path | None = None
    key: Path | None = None
    username: str | None = None
    password: str | None = field(default=None, repr=False)
    keepalive_s: int = 30
    # The largest piece of a transfer. A packet is at most 16 KiB larger.
    chunk_bytes: int = 512 << 10
