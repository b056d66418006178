"""Tests that find nothing in a capture, or no way through a NAT, mean something only if both work."""

import os
import socket

import pytest

from tests.support.network import Network


def test_a_host_behind_nat_only_dials_out_and_the_capture_joins_its_packets():
    with Network() as network, socket.create_server((network.address, 0)) as server:
        homes = [network.add_host_behind_nat() for _ in range(2)]
        assert homes[0].address == homes[1].address
        words = [os.urandom(3000) for _ in homes]
        with network.capture() as capture:
            for home, word in zip(homes, words, strict=True):
                with home.inside(), socket.create_connection(server.getsockname(), 5) as near:
                    far, (seen_as, _) = server.accept()
                    with far:
                        for part in word[:1000], word[1000:]:
                            near.sendall(part)
                            assert far.recv(len(part), socket.MSG_WAITALL) == part
                assert seen_as == home.router.address
        assert sorted(filter(None, capture.streams.values())) == sorted(words)
        assert capture.holds(words[0][990:1010]) and not capture.holds(words[0][:10] + words[1][:10])

        neighbour = network.add_host()
        neighbour.run("ip", f"route add {homes[0].address} via {homes[0].router.address}")
        with homes[0].inside(), socket.create_server(("", 7000)), neighbour.inside():
            for address in homes[0].address, homes[0].router.address:
                with pytest.raises(TimeoutError):
                    socket.create_connection((address, 7000), 0.05)
