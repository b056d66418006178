from contextlib import closing

import pytest

from tests.comm.conftest import auto_close  # noqa: F401
from tests.relay.harness import LocalRelay
from towline.comm.tls import make_certificate, make_key


@pytest.fixture
def relay():
    with closing(LocalRelay()) as relay:
        yield relay


@pytest.fixture
def pem(tmp_path):
    key = make_key()
    (path := tmp_path / "tls.pem").write_bytes(make_certificate(key, ["127.0.0.1", "head.example"]) + key)
    return path
