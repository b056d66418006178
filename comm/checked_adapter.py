"""A `requests` adapter that has each new socket checked before anything is sent on it."""

import socket
from collections.abc import Callable

from requests.adapters import HTTPAdapter
from urllib3 import HTTPConnectionPool, HTTPSConnectionPool
from urllib3.connection import HTTPConnection, HTTPSConnection


def checked_adapter(check: Callable[[socket.socket], None]) -> HTTPAdapter:
    """What `check` raises reaches the caller as it is, unless it is an `OSError`."""

    class Checked(HTTPConnection):
        def connect(self) -> None:
            super().connect()
            check(self.sock)
            self.is_verified = True  # or urllib3 would warn of an unverified request

    class CheckedTls(Checked, HTTPSConnection):
        pass

    class Pool(HTTPConnectionPool):
        ConnectionCls = Checked

    class TlsPool(HTTPSConnectionPool):
        ConnectionCls = CheckedTls

    adapter = HTTPAdapter()
    adapter.poolmanager.pool_classes_by_scheme = {"http": Pool, "https": TlsPool}
    return adapter
