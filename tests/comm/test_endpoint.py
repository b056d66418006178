import socket

import pytest

from tests.comm.ranks import Rank, form
from towline.comm.ring import Endpoint, RingError


def test_endpoints_share_no_port_and_no_key(auto_close):
    endpoints = [auto_close(Endpoint()) for _ in range(50)]
    assert len({port for each in endpoints for port in (each.port, each.store_port)}) == 100
    assert len({each.public_key for each in endpoints}) == 50


def test_a_reserved_port_cannot_be_taken_and_does_not_answer_before_the_worker_listens(auto_close):
    endpoint = auto_close(Endpoint())
    for port in endpoint.port, endpoint.store_port:
        with pytest.raises(OSError, match="in use"):
            auto_close(socket.socket()).bind(("127.0.0.1", port))
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", port))


def test_a_restarted_worker_gets_its_port_back_but_a_second_worker_does_not(auto_close):
    ranks = [auto_close(Rank()), auto_close(Rank())]
    form(ranks, ["inline"])
    port = ranks[1].port
    ranks[1].close()
    assert auto_close(Endpoint(port)).port == port
    with pytest.raises(RingError, match=f"Cannot use port {port}"):
        Endpoint(port)


def test_a_port_that_another_program_listens_on_is_refused(auto_close):
    port = auto_close(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
    with pytest.raises(RingError, match=f"Cannot use port {port}"):
        Endpoint(port)
