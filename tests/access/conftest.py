import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.cluster import Cluster


@dataclass(frozen=True)
class Certificates:
    """An authority, and the certificate that it signed for `localhost` alone."""

    ca: Path
    ca_key: Path
    cert: Path
    key: Path


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    folder = tmp_path_factory.mktemp("certificates")
    made = Certificates(*(folder / name for name in ("ca.pem", "ca.key", "cert.pem", "cert.key")))

    def make(name, cert, key, *extensions, signer=()):
        command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
        command += ["-subj", f"/CN={name}", "-out", cert, "-keyout", key, *signer]
        subprocess.run([*command, *(word for each in extensions for word in ("-addext", each))], check=True)

    make("authority", made.ca, made.ca_key, "keyUsage=keyCertSign")
    signer = ["-CA", made.ca, "-CAkey", made.ca_key]
    make("coordinator", made.cert, made.key, "subjectAltName=DNS:localhost", "basicConstraints=CA:FALSE", signer=signer)
    return made


@pytest.fixture(scope="module")
def keyless(tmp_path_factory):
    """A coordinator with no secrets and no workers."""
    with Cluster(tmp_path_factory.mktemp("keyless")) as cluster:
        yield cluster.start_coordinator()
