"""Hosts in network namespaces of their own, on a switch that this process is plugged into too. Needs iproute2.

    with Network() as network, Cluster(state) as cluster:
        network.start_coordinator(cluster)
        host = network.add_host()
        cluster.start_worker(model, 1, env=host.env)

The namespaces have no names, only descriptors. So they and their devices go with this process, however it ends.
"""

import ctypes
import fcntl
import os
import random
import shutil
import struct
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing, contextmanager
from itertools import combinations
from pathlib import Path

import pytest

from tests.support.capture import Capture

_RANGE = "198.18.0.0/15"  # set aside for tests of networks
_CLONE_NEWNET = 0x40000000
_TUNSETIFF, _IFF_TUN, _IFF_NO_PI = 0x400454CA, 0x1, 0x1000
_NAT_RULES = """
table ip nat {
    chain out { type nat hook postrouting priority srcnat; iifname "home" masquerade; }
    chain in { type filter hook prerouting priority filter; iifname != "home" ct state != established drop; }
}
"""
_libc = ctypes.CDLL(None, use_errno=True)


def _call(function, *arguments):
    if function(*arguments):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _enter(path):
    with Path(path).open("rb") as namespace:
        _call(_libc.setns, namespace.fileno(), _CLONE_NEWNET)
    return path


class _EnteredOnArrival(str):
    """A namespace's path. A forked process enters it as it unpickles its environment, before it runs anything."""

    def __reduce__(self):
        return _enter, (str(self),)


def _run(tool, *lines):
    done = subprocess.run([tool, "-batch", "-"], input="\n".join([*lines, ""]), text=True, capture_output=True)
    if done.returncode:
        raise OSError(f"{tool} {lines}: {done.stderr.strip()}")


@contextmanager
def steady_addresses(mode=fcntl.LOCK_SH):
    """Meanwhile no other test changes this machine's addresses, on which Chromium would drop its connections."""
    # Whoever waits holds the first, so a test that has just let go of the second cannot take it straight back.
    paths = [Path(tempfile.gettempdir(), f"towline-tests-{os.getuid()}.{name}") for name in ("next", "lock")]
    with paths[1].open("a") as lock:
        with paths[0].open("a") as next_in_line:
            fcntl.flock(next_in_line, fcntl.LOCK_EX)
            fcntl.flock(lock, mode)
        yield


class _Namespace:
    def __init__(self, owned):
        with Path("/proc/thread-self/ns/net").open("rb") as home:
            _call(_libc.unshare, _CLONE_NEWNET)
            held = owned.enter_context(Path("/proc/thread-self/ns/net").open("rb"))  # noqa: SIM115
            _call(_libc.setns, home.fileno(), _CLONE_NEWNET)
        self.path = f"/proc/{os.getpid()}/fd/{held.fileno()}"

    @contextmanager
    def inside(self):
        """Sockets, threads and subprocesses that this thread makes meanwhile are here for good. Forks take `env`."""
        with Path("/proc/thread-self/ns/net").open("rb") as home:
            _enter(self.path)
            try:
                yield
            finally:
                _call(_libc.setns, home.fileno(), _CLONE_NEWNET)

    def run(self, tool, *lines):
        with self.inside():
            _run(tool, *lines)


class Host(_Namespace):
    def __init__(self, owned, number):
        super().__init__(owned)
        self.number = number
        self.addresses = []  # of eth0, eth1
        self.unreachable = set()
        self.env = {"TEST_HOST": _EnteredOnArrival(self.path)}
        # What is sent to a bridge with no ports is lost without a word.
        self.run("ip", "link set lo up", "link add void type bridge", "link set void arp off up")

    @property
    def address(self):
        return self.addresses[0]

    def block_inbound(self, *, but=()):
        """A firewall on eth0 that drops the first packet of each TCP connection, unless to a port in `but`."""
        rule = "filter add dev eth0 ingress protocol ip"
        opening = "match ip protocol 6 0xff match u8 0x02 0x12 at 33"  # SYN without ACK
        self.run(
            "tc",
            "filter delete dev eth0 ingress",
            *(f"{rule} prio 1 u32 match ip dport {port} 0xffff classid 1:1" for port in but),
            f"{rule} prio 2 u32 {opening} action mirred egress redirect dev void",
        )

    def allow_inbound(self):
        self.run("tc", "filter delete dev eth0 ingress")


class HostBehindNat(_Namespace):
    """The one host of a home network. The switch knows only its `router`, which is what to `cut` or `slow`."""

    def __init__(self, owned, router, address):
        super().__init__(owned)
        self.router, self.address = router, address
        self.env = {"TEST_HOST": _EnteredOnArrival(self.path)}
        gateway = address.rpartition(".")[0] + ".1"
        router.run("ip", f"link add home up type veth peer name eth0 netns {self.path}")
        router.run("ip", f"address add {gateway}/24 dev home")
        self.run("ip", "link set lo up", f"address add {address}/24 dev eth0", "link set eth0 up")
        self.run("ip", f"route add default via {gateway}")
        with router.inside():
            Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
            subprocess.run(["nft", "-f", "-"], input=_NAT_RULES, text=True, check=True)


class Network:
    """Use as a context manager. It skips the test where namespaces cannot be made."""

    def __init__(self):
        self.hosts = []
        self._owned = ExitStack()
        self._cuts = set()
        self._lines = {}

    def __enter__(self):
        if sys.platform != "linux" or os.geteuid():
            pytest.skip("network namespaces need root on Linux")
        try:
            self._switch = _Namespace(self._owned)
            self._switch.run("ip", *(f"link add lan{lan} up type bridge" for lan in range(2)))
        except OSError as error:
            self._owned.close()
            pytest.skip(f"cannot make network namespaces: {error}")
        with steady_addresses(fcntl.LOCK_EX):
            self._subnet = self._claim_subnet()
            self._owned.callback(self._unplug)
            self.address, device = f"198.18.{self._subnet}.1", f"towline{self._subnet}"  # this process's
            # A link-local address would arrive a second later.
            _run("ip", f"link set {device} addrgenmode none", f"address add {self.address}/24 dev {device}")
            _run("ip", f"link set {device} up")
            self._switch.run("ip", "link set uplink master lan0 up")
        if _RANGE not in os.environ.get("no_proxy", ""):
            os.environ["no_proxy"] = ",".join(filter(None, [_RANGE, os.environ.get("no_proxy")]))
        return self

    def __exit__(self, *_):
        self._owned.close()

    def start_coordinator(self, cluster, *flags):
        """In this process's namespace, where every host reaches it."""
        cluster.host, cluster.url = self.address, f"http://{self.address}:{cluster.port}"
        return cluster.start_coordinator("--insecure", *flags)

    def add_host(self):
        self.hosts.append(host := Host(self._owned, len(self.hosts) + 2))
        self.add_interface(host)
        return host

    def add_host_behind_nat(self, address="192.168.1.2"):
        """It can dial out, and nothing can dial it. Several may have one address. Needs nftables."""
        if not shutil.which("nft"):
            pytest.skip("a NAT needs nftables")
        return HostBehindNat(self._owned, self.add_host(), address)

    def capture(self):
        """A context manager that gives a `Capture` of all that crosses the switch. A `slow` line does not."""
        with self._switch.inside():
            return closing(Capture())

    def add_interface(self, host):
        """Returns its address. A host's second, eth1, is on a network that joins only hosts."""
        lan = len(host.addresses)
        port, address = f"port{host.number}-{lan}", f"198.{18 + lan}.{self._subnet}.{host.number}"
        self._switch.run("ip", f"link add {port} master lan{lan} up type veth peer name eth{lan} netns {host.path}")
        host.run("ip", f"address add {address}/24 dev eth{lan}", f"link set eth{lan} up")
        host.run("tc", f"qdisc add dev eth{lan} ingress")
        host.addresses.append(address)
        return address

    def cut(self, host, other=None):
        """Silently drops all between two hosts, or between one and everything, this process included."""
        self._cuts.add(frozenset({host, other} - {None}))
        self._apply_cuts()

    def heal(self, host, other=None):
        """Undoes the `cut` that had the same arguments."""
        self._cuts.discard(frozenset({host, other} - {None}))
        self._apply_cuts()

    def slow(self, host, other, *, delay=0.0, bandwidth=float("inf")):
        """Gives a pair's first addresses a line of their own: `delay` seconds and `bandwidth` bytes a second each way.

        It replaces any that they had, and bypasses their firewalls.
        """
        pair = frozenset({host, other})
        if pair in self._lines:
            self._lines.pop(pair).close()
        self._lines[pair] = line = self._owned.enter_context(ExitStack())
        with ExitStack() as stack:
            ends = [stack.enter_context(_tunnel(*way)).fileno() for way in ((host, other), (other, host))]
            command = [sys.executable, "-IS", Path(__file__).with_name("slow_line.py"), delay, bandwidth, *ends]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            process = line.enter_context(subprocess.Popen(list(map(str, command)), pass_fds=ends, **pipes))
        line.callback(process.kill)
        process.stdout.readline()

    def _unplug(self):
        with steady_addresses(fcntl.LOCK_EX):
            _run("ip", f"link delete towline{self._subnet}")

    def _claim_subnet(self):
        """Only one process can make a device of a given name."""
        for number in random.SystemRandom().sample(range(256), 256):
            try:
                _run("ip", f"link add towline{number} type veth peer name uplink netns {self._switch.path}")
            except OSError as error:
                if "File exists" not in str(error):
                    raise
            else:
                return number
        raise OSError("every subnet is taken")

    def _apply_cuts(self):
        apart = {host: [] for host in self.hosts}
        for one, other in combinations(self.hosts, 2):
            if any(cut <= {one, other} for cut in self._cuts):
                apart[one] += other.addresses
                apart[other] += one.addresses
        for host, addresses in apart.items():
            wanted = set(addresses)
            host.run(
                "ip",
                *(f"route add {address} dev void" for address in wanted - host.unreachable),
                *(f"route delete {address} dev void" for address in host.unreachable - wanted),
            )
            host.unreachable = wanted
            plug = "nomaster" if frozenset({host}) in self._cuts else "master lan0"
            self._switch.run("ip", f"link set port{host.number}-0 {plug}")


@contextmanager
def _tunnel(host, other):
    """The packets that `host` sends to `other`, as a file."""
    name = f"to{other.number}"
    with host.inside(), Path("/dev/net/tun").open("r+b", buffering=0) as device:
        fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _IFF_TUN | _IFF_NO_PI))
        # The metric lets a cut come first.
        _run("ip", f"link set {name} qlen 9999 up", f"route add {other.address} dev {name} src {host.address} metric 1")
        yield device
