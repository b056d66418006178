from contextlib import closing

import pytest

from tests.comm.conftest import auto_close  # noqa: F401
from tests.relay.harness import LocalRelay


@pytest.fixture
def relay():
    with closing(LocalRelay()) as relay:
        yield relay
