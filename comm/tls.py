"""Self-signed certificates, and pins of their public keys. Import it late: `cryptography` is slow to load."""

import hashlib
import ipaddress
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
    load_pem_private_key,
)
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

_LIFETIME = timedelta(days=820)  # Apple's systems refuse more than 825
_CLOCK_SKEW = timedelta(days=1)


def make_key() -> bytes:
    """A private key as PEM. P-256, since browsers take no Ed25519."""
    return ec.generate_private_key(ec.SECP256R1()).private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())


def make_certificate(key_pem: bytes, hosts: Iterable[str]) -> bytes:
    """A self-signed certificate for these names and addresses, as PEM. It is no authority: it can sign no other."""
    key = load_pem_private_key(key_pem, None)
    assert isinstance(key, ec.EllipticCurvePrivateKey)
    public, now = key.public_key(), datetime.now(UTC)
    key_id = x509.SubjectKeyIdentifier.from_public_key(public)
    # Trust stores look certificates up by subject, so two coordinators must not share one.
    name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"Towline {key_id.digest[:6].hex()}")])
    signs_handshakes = x509.KeyUsage(True, False, False, False, False, False, False, False, False)
    return (
        x509.CertificateBuilder(name, name, public, x509.random_serial_number())
        .not_valid_before(now - _CLOCK_SKEW)
        .not_valid_after(now + _LIFETIME)
        .add_extension(x509.SubjectAlternativeName(map(general_name, dict.fromkeys(hosts))), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(signs_handshakes, critical=True)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(key_id, critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_subject_key_identifier(key_id), critical=False)
        .sign(key, hashes.SHA256())
        .public_bytes(Encoding.PEM)
    )


def hosts_of(certificate_pem: bytes) -> list[str]:
    names = x509.load_pem_x509_certificate(certificate_pem).extensions
    return [str(name.value) for name in names.get_extension_for_class(x509.SubjectAlternativeName).value]


def expiry_of(certificate_pem: bytes) -> datetime:
    return x509.load_pem_x509_certificate(certificate_pem).not_valid_after_utc


def pin_of(certificate_der: bytes) -> str:
    """The SHA-256 of its public key (SPKI), in hex. It stays the same when the certificate is issued again."""
    public = x509.load_der_x509_certificate(certificate_der).public_key()
    return hashlib.sha256(public.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)).hexdigest()


def general_name(host: str) -> x509.IPAddress | x509.DNSName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
