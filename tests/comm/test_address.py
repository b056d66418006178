import socket

import netifaces
import pytest

from tests.support.network import Network
from towline.comm.address import (
    interface_of,
    listening_address,
    private_subnet,
    public_interfaces,
    with_port,
)
from towline.comm.route import AddressError, Route, find_route


@pytest.fixture
def interfaces(monkeypatch):
    four, six = netifaces.AF_INET, netifaces.AF_INET6
    table = {
        "lo": {four: [{"addr": "127.0.0.1"}]},
        "eth0": {six: [{"addr": "2001:db8::7"}], four: [{"addr": "203.0.113.7"}]},
        "eth1": {six: [{"addr": "fe80::1%eth1"}, {"addr": "2001:db8::8"}]},
        "down0": {six: [{"addr": "fe80::2%down0"}]},
    }
    monkeypatch.setattr(netifaces, "interfaces", lambda: list(table))
    monkeypatch.setattr(netifaces, "ifaddresses", table.__getitem__)


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1", "0.0.0.0"])
def test_a_coordinator_on_this_machine_is_reached_over_loopback(host):
    assert find_route(f"http://{host}:8000", None) == Route("127.0.0.1", "127.0.0.1")


def test_ipv4_is_preferred_whatever_order_the_resolver_gives(monkeypatch):
    found = [(socket.AF_INET6, 0, 0, "", ("::1", 0, 0, 0)), (socket.AF_INET, 0, 0, "", ("127.0.0.1", 0))]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: found)
    assert find_route("http://both:8000", None) == Route("127.0.0.1", "127.0.0.1")


@pytest.mark.parametrize(("name", "address"), [("eth0", "203.0.113.7"), ("eth1", "2001:db8::8")])
def test_a_named_interface_overrides_the_route(interfaces, name, address):
    assert find_route("http://localhost:8000", name) == Route(address, "127.0.0.1")
    assert interface_of(address) == name


@pytest.mark.parametrize(("name", "problem"), [("wlan9", "does not exist"), ("down0", "has no IP address")])
def test_an_unusable_interface_is_refused_with_a_list_of_the_usable(interfaces, name, problem):
    with pytest.raises(AddressError, match=rf"'{name}' {problem}.*lo \(127.0.0.1\), eth0 \(203.0.113.7\), eth1"):
        find_route("http://localhost:8000", name)


def test_an_unresolvable_host_is_named(monkeypatch):
    def fail(*_, **__):
        raise socket.gaierror("Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", fail)
    with pytest.raises(AddressError, match="Cannot resolve the coordinator's host 'nowhere'"):
        find_route("http://nowhere:8000", None)


@pytest.mark.parametrize("url", ["", "localhost:8000", "http://", "http://[::1"])
def test_a_url_without_a_host_is_refused(url):
    with pytest.raises(AddressError, match="http://HOST:PORT"):
        find_route(url, None)


def test_only_a_worker_behind_nat_listens_everywhere():
    assert listening_address("127.0.0.1") == "127.0.0.1"
    assert listening_address("203.0.113.7") == "0.0.0.0"
    assert listening_address("2001:db8::7") == "::"


def test_an_ipv6_address_is_bracketed_before_its_port():
    assert (with_port("::1", 80), with_port("127.0.0.1", 80)) == ("[::1]:80", "127.0.0.1:80")


def test_a_subnet_is_private_only_if_nccl_would_use_a_private_address_there():
    subnets = {
        "192.168.1.2/24": "192.168.1.0/24",
        "172.20.3.4/14": "172.20.0.0/14",
        "fd12::5/64": "fd12::/64",
        "172.32.0.1/16": None,
        "100.64.0.9/10": None,
        "2001:db8::1/64": None,
    }
    with Network() as network, network.add_host().inside():
        host = network.hosts[0]
        for number, address in enumerate(subnets):
            host.run("ip", f"link add net{number} up type bridge", f"address add {address} dev net{number}")
        host.run("ip", "address add 10.0.0.1/8 dev eth0")  # after a public one
        assert {address: private_subnet(address.partition("/")[0]) for address in subnets} == subnets
        assert [private_subnet(each) for each in ("10.0.0.1", "127.0.0.1", "192.168.1.3")] == [None] * 3

        assert public_interfaces("net") == ["net3", "net4", "net5"]
        assert public_interfaces("=net,net0,lo") == []
        assert public_interfaces("^net,lo") == public_interfaces("^=net3,net4,net5") == ["eth0"]
