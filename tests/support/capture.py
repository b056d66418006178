"""Records what crosses a test network's switch, as an eavesdropper on it would."""

import select
import socket
import struct
import threading
from collections import defaultdict
from typing import NamedTuple

_ETH_P_ALL, _ETH_P_IP = 0x0003, 0x0800
_SO_RCVBUFFORCE, _SOL_PACKET, _PACKET_STATISTICS = 33, 263, 6
_SYN = 0x02


class Flow(NamedTuple):
    """One direction of a TCP connection."""

    source: str
    source_port: int
    target: str
    target_port: int


class Capture:
    """Records until it is closed, on every device of the namespace that it is made in. Read it afterwards."""

    def __init__(self):
        self._socket = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, socket.htons(_ETH_P_ALL))
        self._socket.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 256 << 20)
        self._packets = []
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._record, daemon=True)
        self._thread.start()

    def close(self):
        self._closing.set()
        self._thread.join()
        with self._socket:
            _, dropped = struct.unpack("II", self._socket.getsockopt(_SOL_PACKET, _PACKET_STATISTICS, 8))
        assert not dropped, f"the capture missed {dropped} packets, so it proves nothing"
        self.streams, self._others = _reassemble(self._packets)  # `streams` has each flow's payload

    def holds(self, text):
        """Whether a TCP stream or another packet has this string, or these bytes."""
        wanted = text.encode() if isinstance(text, str) else bytes(text)
        return any(wanted in data for data in (*self.streams.values(), *self._others))

    def _record(self):
        buffer = memoryview(bytearray(1 << 20))  # the kernel passes segments on unsplit
        while True:
            closing = self._closing.is_set()
            if select.select([self._socket], [], [], 0 if closing else 0.02)[0]:
                size, (_, protocol, kind, *_) = self._socket.recvfrom_into(buffer)
                if kind != socket.PACKET_OUTGOING:  # it was seen on its way in
                    self._packets.append((protocol, bytes(buffer[:size])))
            elif closing:
                return


def _reassemble(packets):
    """The payloads by flow, in order and without retransmissions, and the packets that are not TCP over IPv4."""
    connections, others = defaultdict(list), []  # for each flow: a first sequence number, and payloads by offset
    for protocol, packet in packets:
        if protocol != _ETH_P_IP or packet[9] != socket.IPPROTO_TCP:
            others.append(packet)
            continue
        segment = packet[(packet[0] & 15) * 4 :]
        source_port, target_port, number, _, words, flags = struct.unpack_from("!HHIIBB", segment)
        flow = Flow(socket.inet_ntoa(packet[12:16]), source_port, socket.inet_ntoa(packet[16:20]), target_port)
        number += bool(flags & _SYN)
        if not connections[flow] or (flags & _SYN and number != connections[flow][-1][0]):
            connections[flow].append((number, []))
        first, payloads = connections[flow][-1]
        payloads.append(((number - first + 2**31) % 2**32 - 2**31, segment[(words >> 4) * 4 :]))
    return {flow: b"".join(_joined(payloads) for _, payloads in each) for flow, each in connections.items()}, others


def _joined(payloads):
    parts, end = [], -(2**31)
    for offset, payload in sorted(payloads, key=lambda each: each[0]):
        parts.append(payload[max(0, end - offset) :])
        end = max(end, offset + len(payload))
    return b"".join(parts)
