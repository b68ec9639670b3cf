"""TLS between the coordinator and a worker, without certificate files or a certificate authority."""

import datetime

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from outrider.wire.transport import WORKER_TLS_NAME


def self_signed() -> tuple[bytes, bytes]:
    """A key that never leaves this process, and the one certificate that the coordinator will trust for it."""
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string(f"CN={WORKER_TLS_NAME}")
    # The key dies with the process. The dates are wide so that a host's wrong clock cannot invalidate it.
    validity = datetime.datetime(2000, 1, 1), datetime.datetime(9999, 1, 1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), *validity)
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName(WORKER_TLS_NAME)]), critical=False)
    pem = serialization.Encoding.PEM
    return (
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
        builder.sign(key, hashes.SHA256()).public_bytes(pem),
    )
