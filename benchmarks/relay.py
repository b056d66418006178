"""What the relay costs: throughput against a direct link, the coordinator's delay meanwhile, and its own memory.

It needs root, for network namespaces.
"""

import argparse
import socket
import ssl
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

import psutil
from websockets.sync.client import ClientConnection, connect

from benchmarks.harness import in_turns, print_goal, print_machine, use_two_cores
from benchmarks.workloads import MODEL, Target
from tests.support.exposed import ExposedCluster
from tests.support.network import Network
from towline.comm.http import Connection
from towline.comm.relay_protocol import FRAME_BYTES, PATH, TICKET_HEADER, CarriedEdge, EdgeTable, make_ticket
from towline.comm.secrets import digest_of
from towline.comm.tls import make_certificate, make_key
from towline.coordinator.listener import Tls
from towline.coordinator.relay.built_in import BuiltInRelay

DELAY = 0.025  # seconds each way between the workers, with the coordinator's machine half-way
LOADS = {"one stream": ("single", 1, 1), "16 at once": ("mixed", 1, 16), "64 at once": ("mixed", 2, 64)}
PROBED = {"/cluster": 9.7, "/jobs?limit=20": 10.3}  # calls a second, which do not keep step with each other
STALL_SECONDS = 20
BULK_BYTES = 1 << 30


@contextmanager
def two_hosts(relayed: bool) -> Iterator[ExposedCluster]:
    """Default settings. For the relay, the workers' hosts cannot reach each other."""
    with tempfile.TemporaryDirectory() as state, Network() as network, ExitStack() as stack:
        cluster = stack.enter_context(ExposedCluster(network, Path(state), benchmark=True))
        hosts = network.add_host(), network.add_host()
        for host in hosts:
            network.slow(host, cluster.hub, delay=DELAY / 2)
        if relayed:
            network.cut(*hosts)
        else:
            network.slow(*hosts, delay=DELAY)
        invite = cluster.start_coordinator().secret_from("invite")
        for host, layers in zip(hosts, ("0:17", "17:30"), strict=True):
            flags = "--stages", 2, "--layers", layers, "--auto-batch-size", 64, "--speculation", "off"
            cluster.join(host, invite, "--model", MODEL, *flags)
        assert cluster.pipeline(2)["channels"] == ["relay" if relayed else "inline"]
        yield cluster


@contextmanager
def probing(connection: Connection, milliseconds: list[float]) -> Iterator[None]:
    """Calls are timed from when they were due, so a stall counts for each that it delays."""
    done = threading.Event()

    def call(path: str, per_second: float) -> None:
        connection.call("GET", path)  # the TLS handshake
        due = time.perf_counter()
        while not done.wait(max(0.0, (due := due + 1 / per_second) - time.perf_counter())):
            connection.call("GET", path)
            milliseconds.append(1000 * (time.perf_counter() - due))

    with ThreadPoolExecutor(len(PROBED)) as pool:
        calls = [pool.submit(call, *each) for each in PROBED.items()]
        try:
            yield
        finally:
            done.set()
        for each in calls:
            each.result()


def measure_throughput(runs: int) -> None:
    with two_hosts(relayed=False) as direct, two_hosts(relayed=True) as relayed:
        waits: dict[ExposedCluster, list[float]] = {direct: [], relayed: []}

        def rate(cluster: ExposedCluster, workload: str, scale: int, concurrency: int, run: int) -> float:
            access = cluster.url, cluster.key, cluster.certificate
            target = Target(Connection(*access))
            target.warm_up()
            with probing(Connection(*access), waits[cluster]):
                return target.rate(workload, run, scale, concurrency)

        for name, load in LOADS.items():
            rates = {f"{name}, direct": partial(rate, direct, *load), f"{name}, relayed": partial(rate, relayed, *load)}
            without, through = map(statistics.median, in_turns(rates, runs, "tokens/s", rotate=True).values())
            print_goal(f"{name}, relayed over direct", through / without, "x", least=0.85)
        percentiles = {cluster: statistics.quantiles(each, n=100)[-1] for cluster, each in waits.items()}
        print(f"The coordinator's 99th percentile beside a direct link: {percentiles[direct]:.2f} ms")
        print_goal(f"Beside the relay, of {len(waits[relayed])} calls", percentiles[relayed], " ms", most=100)


@contextmanager
def one_edge() -> Iterator[tuple[ClientConnection, ClientConnection, psutil.Process]]:
    """The two ends of an edge through a coordinator's relay, over TLS on loopback, and the relay's process."""
    with tempfile.TemporaryDirectory() as state, ExitStack() as stack:
        pem, key, tickets = Path(state) / "certificate.pem", make_key(), (make_ticket(1), make_ticket(1))
        pem.write_bytes(make_certificate(key, ["127.0.0.1"]) + key)
        relay = stack.enter_context(closing(BuiltInRelay(Path(state), "benchmark", Tls(pem, None))))
        relay.set_table(EdgeTable(1, [CarriedEdge((digest_of(tickets[0]), digest_of(tickets[1])), 2 * STALL_SECONDS)]))
        port, others, ends = stack.enter_context(socket.create_server(("127.0.0.1", 0))), _children(), []
        for ticket in tickets:
            near = socket.create_connection(port.getsockname())
            relay.hand_over(port.accept()[0])
            options = {"additional_headers": {TICKET_HEADER: ticket}, "ping_interval": None, "close_timeout": 1}
            trust = ssl.create_default_context(cafile=pem)
            ends.append(stack.enter_context(connect(f"wss://127.0.0.1{PATH}", sock=near, ssl=trust, **options)))
        for end in ends:
            end.recv()  # the pairing
        (process,) = _children() - others
        yield *ends, process


def _children() -> set[psutil.Process]:
    return set(psutil.Process().children())


def measure_stall() -> None:
    with one_edge() as (writer, reader, relay), ThreadPoolExecutor(1) as pool:
        frame, num_frames, num_sent = bytes(FRAME_BYTES), BULK_BYTES // FRAME_BYTES, 0

        def write() -> None:
            nonlocal num_sent
            while num_sent < num_frames:
                writer.send(frame)
                num_sent += 1

        def show(when: str) -> None:
            print(f"{when}: {relay.memory_info().rss / 1e6:.1f} MB, with {num_sent * FRAME_BYTES / 1e6:.1f} MB sent")

        show("The relay's memory before")
        writing = pool.submit(write)
        for seconds in (STALL_SECONDS // 2, STALL_SECONDS):
            time.sleep(STALL_SECONDS / 2)
            show(f"After the reader has stalled for {seconds} s")
        spent = sum(relay.cpu_times()[:2])
        for _ in range(num_frames):
            assert reader.recv() == frame
        writing.result()
        show("After it has read everything")
        print(f"The relay carries {BULK_BYTES / 1e6 / (sum(relay.cpu_times()[:2]) - spent):.0f} MB in a CPU-second")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3, help="of each load on each link; 0 measures memory alone (3)")
    runs = parser.parse_args().runs
    use_two_cores()
    print_machine()
    measure_stall()
    if runs > 0:
        measure_throughput(runs)


if __name__ == "__main__":
    main()
