"""Keys, signatures and the roster that says whose keys they are."""

import hashlib
import re
from collections.abc import Callable
from functools import cached_property
from typing import Annotated

import msgspec
from nacl import bindings
from nacl.exceptions import CryptoError

from fedq.errors import FedqError, Rejected

# Returns that many random bytes: `os.urandom`, except in the simulator.
Entropy = Callable[[int], bytes]
Key = Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]

MAX_ROSTER_SITES = 2000
RESERVED_NAMES = ("aggregator", "broker")


def check_site_name(name: str) -> str:
    """Names go into topics, certificates, ACLs and paths, so they are kept plain."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}", name):
        raise FedqError(
            f"{name!r} cannot be a site's name.",
            "Use up to 63 letters, digits, '_', '.' or '-', starting with a letter or a digit.",
        )
    if name.lower() in RESERVED_NAMES:
        raise FedqError(f"The name {name!r} is reserved.", "Give the site another name.")
    return name


def digest(purpose: str, *parts: bytes, key: bytes = b"") -> bytes:
    """BLAKE2b-256 of length-prefixed parts; with a key, the KDF."""
    framed = [len(part).to_bytes(8, "little") + part for part in (purpose.encode(), *parts)]
    return hashlib.blake2b(b"".join(framed), digest_size=32, key=key, person=b"fedq/1").digest()


def agree(secret: bytes, public: bytes) -> bytes:
    """X25519."""
    try:
        return bindings.crypto_scalarmult(secret, public)
    except CryptoError:
        raise Rejected("weak_key") from None


def verify(public: bytes, purpose: str, body: bytes, signature: bytes) -> None:
    try:
        if len(signature) != bindings.crypto_sign_BYTES:
            raise Rejected("bad_signature")
        bindings.crypto_sign_open(signature + digest(purpose, body), public)
    except CryptoError:
        raise Rejected("bad_signature") from None


class Identity:
    """An Ed25519 key pair, from a secret 32-byte seed."""

    def __init__(self, seed: bytes) -> None:
        self.public, self._secret = bindings.crypto_sign_seed_keypair(seed)

    def sign(self, purpose: str, body: bytes) -> bytes:
        signed = bindings.crypto_sign(digest(purpose, body), self._secret)
        return signed[: bindings.crypto_sign_BYTES]

    def shared_secret(self, peer: bytes) -> bytes:
        return agree(
            bindings.crypto_sign_ed25519_sk_to_curve25519(self._secret),
            bindings.crypto_sign_ed25519_pk_to_curve25519(peer),
        )


class Roster(msgspec.Struct, frozen=True, forbid_unknown_fields=True, dict=True):
    """Who is in the federation. A site pins it; a change needs its operator's consent."""

    aggregator: Key
    sites: dict[str, Key]
    # Empty: pods of `pod_size` form in name order, and leftovers join the last.
    pods: tuple[tuple[str, ...], ...] = ()
    pod_size: Annotated[int, msgspec.Meta(ge=2, le=32)] = 3
    revision: int = 1

    def __post_init__(self) -> None:
        if len(self.sites) > MAX_ROSTER_SITES:
            raise FedqError(f"A roster holds at most {MAX_ROSTER_SITES} sites.")
        if len({check_site_name(name).lower() for name in self.sites}) < len(self.sites):
            raise FedqError("Two sites' names differ only in letter case.", "Rename one.")
        keys = {self.aggregator, *self.sites.values()}
        if len(keys) <= len(self.sites):
            raise FedqError("Two parties on the roster have the same key.")
        if not all(map(bindings.crypto_core_ed25519_is_valid_point, keys)):
            raise FedqError("A key on the roster is damaged.")
        if self.pods and sorted(name for pod in self.pods for name in pod) != sorted(self.sites):
            raise FedqError("The roster's pods must hold each of its sites exactly once.")

    @cached_property
    def hash(self) -> bytes:
        return digest("roster", msgspec.msgpack.encode(self, order="deterministic"))

    @cached_property
    def federation(self) -> str:
        """The federation's name in topics. It follows from the aggregator's key."""
        return digest("federation", self.aggregator).hex()[:16]

    @cached_property
    def pod_of(self) -> dict[str, tuple[str, ...]]:
        """Each site's pod, in name order. No job can change it."""
        pods = [tuple(sorted(pod)) for pod in self.pods]
        if not pods:
            names, size = sorted(self.sites), self.pod_size
            last = max(len(names) // size - 1, 0) * size
            pods = [tuple(names[at : at + size]) for at in range(0, last, size)]
            pods.append(tuple(names[last:]))
        return {name: pod for pod in pods for name in pod}
