"""A `requests` adapter whose sockets are opened and checked by its maker, before anything is sent on them."""

import socket
from collections.abc import Callable

from requests.adapters import HTTPAdapter
from urllib3 import HTTPConnectionPool, HTTPSConnectionPool
from urllib3.connection import HTTPConnection, HTTPSConnection


def checked_adapter(open_socket: Callable[[], socket.socket]) -> HTTPAdapter:
    """`open_socket` does any TLS handshake too. What it raises reaches the caller as it is, unless an `OSError`."""

    class Checked(HTTPConnection):
        def connect(self) -> None:
            self.sock = open_socket()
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
