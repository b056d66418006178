"""uvicorn's handling of one connection, with bounds on its headers and on its closing."""

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 64 << 10


class BoundedProtocol(HttpToolsProtocol):
    """uvicorn's own would keep a header of any length in memory, before its sender has shown a key.

    This counts read by read, so a longer head passes if the read that takes it over the limit also ends it.
    """

    _held = 0

    def data_received(self, data: bytes) -> None:
        self._held += len(data)
        super().data_received(data)
        if self._held > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"A request's URL and headers can be {MAX_HEAD_BYTES >> 10} KB at most.")

    def on_body(self, body: bytes) -> None:
        self._held = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._held = 0
        super().on_message_complete()

    def shutdown(self) -> None:
        idle = self.cycle is None or self.cycle.response_complete
        if idle and self.scheme == "https" and not self.transport.get_write_buffer_size():
            self.transport.abort()  # closing would wait for a goodbye, which a caller's idle connection never sends
        else:
            super().shutdown()
