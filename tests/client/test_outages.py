import itertools
import math
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.support.cluster import free_port
from tests.support.forwarder import Forwarder
from towline.client import Client, Unavailable


def test_a_lost_reply_does_not_make_a_second_job(served):
    accepted = itertools.count()
    with Forwarder(served.port, lambda data: b"" if b" 202 " in data and next(accepted) < 2 else None) as forwarder:
        id = Client(forwarder.url).submit("Only once", max_tokens=1)
    assert forwarder.breaks == 2
    assert served.result(id)
    assert [job.id for job in Client(served.url).list() if job.preview == "Only once"] == [id]


def test_a_stream_cut_inside_an_event_loses_and_repeats_nothing(served):
    events = itertools.count(1)

    def spoil(data):
        """Cuts the connection in the middle of the second event of tokens, and of every seventh after it.

        A job that ends before it is read has only two.
        """
        for event in re.finditer(rb"\nid: \S+\ndata: ", data):
            if next(events) % 7 == 2:
                return data[: event.end() + 9]
        return None

    with Forwarder(served.port, spoil) as forwarder:
        client = Client(forwarder.url)
        id = client.submit("Tea", n=2, seed=3, max_tokens=40, ignore_eos=True, logprobs=0)
        pieces = list(client.stream(id))
        choices = client.wait(id).choices
    assert forwarder.breaks > 0
    for choice in choices:
        own = [piece for piece in pieces if piece.index == choice.index]
        assert "".join(piece.text for piece in own) == choice.text
        assert tuple(token for piece in own for token in piece.tokens) == choice.tokens


def test_calls_ride_out_a_restart_unless_their_patience_ends(cluster):
    client, hasty = Client(cluster.start_coordinator().url), Client(cluster.url, patience=0.2)
    first = client.submit("Before")
    hasty.get(first)
    with ThreadPoolExecutor(3) as pool:
        waiting, streaming = pool.submit(client.wait, first), pool.submit(list, client.stream(first))
        cluster.coordinator.kill()
        submitting = pool.submit(client.submit, "During")
        with pytest.raises(Unavailable, match="No answer from the coordinator"):
            hasty.get(first)
        cluster.start_coordinator()
        client.cancel(first)
        assert waiting.result().error.code == streaming.exception().error.code == "cancelled"
        second = submitting.result()
    assert [job.id for job in client.list()] == [second, first]


def test_a_coordinator_that_never_was_is_not_waited_for_and_the_error_says_what_to_do():
    url = f"http://127.0.0.1:{free_port()}"
    with pytest.raises(Unavailable, match=f"{url} .* Start one with `towline serve`"):
        Client(url, patience=math.inf).submit("Hello")


def test_another_kind_of_server_is_named_as_such():
    class Page(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"<html></html>")

    with HTTPServer(("127.0.0.1", 0), Page) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with pytest.raises(Unavailable, match=r"answered 200 OK.* not a Towline coordinator"):
            Client(f"127.0.0.1:{server.server_port}").submit("Hello")
        server.shutdown()
