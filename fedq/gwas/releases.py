"""A site's notes of what it has released. They outlast a job, because two results subtract.

`release_again` frees a job from what earlier jobs released, but never from its own releases.
"""

from collections.abc import Mapping
from pathlib import Path

import msgspec
from xxhash import xxh3_128

from fedq.contract import RELEASED_ELSEWHERE, RELEASES_FORGOTTEN, SiteContext, decode
from fedq.errors import FedqError, Rejected

FORMAT = 1
# A site's reasons for declining a sum that would subtract from an earlier one, in words.
HOLDERS, DATA = "holders_changed", "released_data_changed"
CORRECTION, SITE_COVARIATES = "genomic_control_changed", "site_covariates_changed"
CHANGES = {
    HOLDERS: "other sites",
    RELEASED_ELSEWHERE: "other sites",
    RELEASES_FORGOTTEN: "unknown sites, if at all (a restored backup has lost the record)",
    DATA: "other data",
    CORRECTION: "another genomic control",
    SITE_COVARIATES: "other site covariates",
}
_STAMP_BYTES = 16


def encode_note(context: SiteContext, content: object) -> bytes:
    return bytes([FORMAT]) + _stamp(context) + msgspec.msgpack.encode(content)


def recall_note(context: SiteContext, name: str) -> memoryview | None:
    """The MessagePack that `encode_note` stored under `name`."""
    note = context.recall(name)
    if note and note[0] > FORMAT:
        raise FedqError("A newer fedq wrote this site's record of GWAS releases.", "Upgrade fedq.")
    return memoryview(note)[1 + _STAMP_BYTES :] if note else None


def binding_note(context: SiteContext, name: str) -> memoryview | None:
    """As `recall_note`, unless the operator has freed this job from the note."""
    if context.release_again and not (context.recall(name) or b"").startswith(_stamp(context), 1):
        return None
    return recall_note(context, name)


def pin(
    context: SiteContext, trait: str, reason: str, facts: Mapping[str, bytes]
) -> dict[str, bytes]:
    """Notes that hold each of `facts` as it was at its first release for `trait`.

    If this site alone changed between two sums, their difference would be its change.
    """
    name = f"gwas/{reason}/{trait}"
    note = binding_note(context, name)
    earlier = {} if note is None else decode(note, dict[str, bytes])
    if any(earlier.get(key, fact) != fact for key, fact in facts.items()):
        raise Rejected(reason)
    if facts.keys() <= earlier.keys():
        return {}
    return {name: encode_note(context, earlier | dict(facts))}


def hash_files(*paths: Path) -> bytes:
    hashed = xxh3_128()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(1 << 18):
                hashed.update(block)
    return hashed.digest()


def _stamp(context: SiteContext) -> bytes:
    """Marks the notes of a freed job. Each job has a folder of its own."""
    freed = context.release_again
    return xxh3_128(bytes(context.folder)).digest() if freed else bytes(_STAMP_BYTES)
