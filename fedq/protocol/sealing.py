"""Packets on the wire: one version byte, then bytes that only the two ends can tell from noise.

    version (1) | salt (24) | AES-256-GCM( header length (4) | header | chunk )

Each packet has its own key, derived from the pair's key and the salt, so no nonce can repeat
across restarts, restored backups or copies of a site.
"""

import hashlib

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from fedq.errors import Rejected
from fedq.protocol.identity import Entropy, Identity, digest

WIRE_VERSION = 1
MAX_PACKET_BYTES = 4 << 20
_VERSION = bytes([WIRE_VERSION])
_SALT_END = 25
_NONCE = bytes(12)
_TAG_BYTES = 16


class Sealer:
    def __init__(self, identity: Identity, peer: bytes, entropy: Entropy) -> None:
        secret = identity.shared_secret(peer)
        # A key for each direction, so that the broker cannot hand a packet back to its sender.
        self._sending = digest("link", identity.public, peer, key=secret)
        self._receiving = digest("link", peer, identity.public, key=secret)
        self._entropy = entropy

    def seal(self, header: bytes, chunk: bytes | memoryview = b"") -> bytearray:
        salt = self._entropy(_SALT_END - 1)
        plain = b"".join((len(header).to_bytes(4, "little"), header, chunk))
        packet = bytearray(_SALT_END + len(plain) + _TAG_BYTES)
        packet[:_SALT_END], sealed = _VERSION + salt, memoryview(packet)[_SALT_END:]
        _cipher(self._sending, salt).encrypt_into(_NONCE, plain, _VERSION, sealed)
        return packet

    def unseal(self, packet: bytearray) -> tuple[memoryview, memoryview]:
        """The header and the chunk."""
        if len(packet) > MAX_PACKET_BYTES:
            raise Rejected("oversized")
        if len(packet) < _SALT_END + _TAG_BYTES:
            raise Rejected("malformed")
        if packet[0] != WIRE_VERSION:
            newer = WIRE_VERSION < packet[0] < 32
            raise Rejected("newer_wire_version_upgrade_fedq" if newer else "malformed")
        cipher = _cipher(self._receiving, bytes(packet[1:_SALT_END]))
        # `decrypt` would first fill its result with zeros.
        plain = np.empty(len(packet) - _SALT_END - _TAG_BYTES, np.uint8).data
        try:
            cipher.decrypt_into(_NONCE, memoryview(packet)[_SALT_END:], _VERSION, plain)
        except InvalidTag:
            raise Rejected("forged") from None
        header_end = 4 + int.from_bytes(plain[:4], "little")
        return plain[4:header_end], plain[header_end:]


def _cipher(key: bytes, salt: bytes) -> AESGCM:
    return AESGCM(hashlib.blake2b(salt, digest_size=32, key=key, person=b"fedq/packet").digest())
