"""TLS keys, and the federation's own certificate authority. Keys are P-256, which any broker takes.

Certificates only open the broker's door. What a party may say is decided by the roster's keys.
"""

from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives import serialization as formats
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedq.errors import FedqError
from fedq.provisioning.files import read_secret, write_file
from fedq.runtime.endpoint import Address

AUTHORITY_DAYS = 30 * 365
_CLOCK_SKEW = timedelta(days=1)
_PEM = formats.Encoding.PEM


def own_key(path: Path) -> ec.EllipticCurvePrivateKey:
    """The private key at `path`, which is made there if there is none."""
    if not path.exists():
        fresh = ec.generate_private_key(ec.SECP256R1())
        pem = fresh.private_bytes(_PEM, formats.PrivateFormat.PKCS8, formats.NoEncryption())
        write_file(path, pem, private=True)
    try:
        key = formats.load_pem_private_key(read_secret(path), None)
    except (TypeError, ValueError):
        key = None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise FedqError(f"{path} is damaged.", "Restore it from a backup.")
    return key


def public_point(key: ec.EllipticCurvePrivateKey) -> bytes:
    point = formats.PublicFormat.CompressedPoint
    return key.public_key().public_bytes(formats.Encoding.X962, point)


def expiry(pem: str) -> datetime:
    return x509.load_pem_x509_certificate(pem.encode()).not_valid_after_utc


def serial(pem: str) -> str:
    return f"{x509.load_pem_x509_certificate(pem.encode()).serial_number:x}"


def only_certificates(path: Path) -> str:
    """The certificates in a PEM file, without any private key that was saved beside them."""
    try:
        found = x509.load_pem_x509_certificates(path.read_bytes())
    except ValueError:
        raise FedqError(f"{path} holds no PEM certificate.") from None
    return "".join(each.public_bytes(_PEM).decode() for each in found)


def _name(common: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common)])


def _draft(name: str, key: ec.EllipticCurvePublicKey, days: int) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    end = now + timedelta(days=days)
    return x509.CertificateBuilder(
        subject_name=_name(name),
        public_key=key,
        serial_number=x509.random_serial_number(),
        not_valid_before=min(now, end) - _CLOCK_SKEW,
        not_valid_after=end,
    ).add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)


class Authority:
    def __init__(self, key: Path, pem: str) -> None:
        self.pem = pem
        self._certificate = x509.load_pem_x509_certificate(pem.encode())
        read_secret(key)  # A lost key is an error here, never silently made anew.
        self._key = own_key(key)

    @classmethod
    def create(cls, key: Path, name: str) -> Self:
        secret = own_key(key)
        usage = x509.KeyUsage(
            key_cert_sign=True,
            crl_sign=True,
            digital_signature=False,
            content_commitment=False,
            key_encipherment=False,
            data_encipherment=False,
            key_agreement=False,
            encipher_only=False,
            decipher_only=False,
        )
        certificate = (
            _draft(name, secret.public_key(), AUTHORITY_DAYS)
            .issuer_name(_name(name))
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(usage, critical=True)
            .sign(secret, hashes.SHA256())
        )
        return cls(key, certificate.public_bytes(_PEM).decode())

    def issue(self, name: str, point: bytes, days: int, serving: Address | None = None) -> str:
        """A client's certificate, or with `serving` the broker's. Neither passes as the other."""
        try:
            key = ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP256R1(), point)
        except ValueError:
            raise FedqError(f"The TLS key of {name} is damaged.") from None
        use = ExtendedKeyUsageOID.SERVER_AUTH if serving else ExtendedKeyUsageOID.CLIENT_AUTH
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        draft = (
            _draft(name, key, days)
            .issuer_name(self._certificate.subject)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(x509.ExtendedKeyUsage([use]), critical=False)
            .add_extension(issuer, critical=False)
        )
        if serving:
            host = x509.IPAddress(serving.ip) if serving.ip else x509.DNSName(serving.host)
            draft = draft.add_extension(x509.SubjectAlternativeName([host]), critical=False)
        return draft.sign(self._key, hashes.SHA256()).public_bytes(_PEM).decode()

    def revocation_list(self, serials: Iterable[str]) -> bytes:
        """It lasts as long as the authority: once a list lapses, a broker refuses everyone."""
        since = datetime.now(UTC) - _CLOCK_SKEW
        draft = x509.CertificateRevocationListBuilder(
            self._certificate.subject, since, self._certificate.not_valid_after_utc
        )
        for each in serials:
            entry = x509.RevokedCertificateBuilder(int(each, 16), since)
            draft = draft.add_revoked_certificate(entry.build())
        return draft.sign(self._key, hashes.SHA256()).public_bytes(_PEM)
