"""Passes packets between two TUN devices, late and at a set rate, until its input closes. Not every kernel has netem.

python slow_line.py DELAY BANDWIDTH DESCRIPTOR DESCRIPTOR
"""

import os
import select
import sys
import time
from collections import deque

BUFFER_SECONDS = 0.5  # of waiting for the line, beyond which a packet is dropped, as by a router


def forward(delay, bandwidth, one, other):
    opposite = {one: other, other: one}
    free_at = dict.fromkeys(opposite, 0.0)
    under_way = {end: deque() for end in opposite}
    while True:
        due = [packets[0][0] for packets in under_way.values() if packets]
        ready, _, _ = select.select([0, one, other], [], [], max(min(due) - time.monotonic(), 0) if due else None)
        if 0 in ready:
            return
        now = time.monotonic()
        for end in ready:
            packet = os.read(end, 1 << 16)
            if free_at[end] < now + BUFFER_SECONDS:
                free_at[end] = max(free_at[end], now) + len(packet) / bandwidth
                under_way[end].append((free_at[end] + delay, packet))
        for end, packets in under_way.items():
            while packets and packets[0][0] <= now:
                os.write(opposite[end], packets.popleft()[1])


if __name__ == "__main__":
    print("ready", flush=True)
    forward(*map(float, sys.argv[1:3]), *map(int, sys.argv[3:]))
