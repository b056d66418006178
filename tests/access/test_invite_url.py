"""Where an invite sends workers, and whether it pins a key."""

import socket
import ssl
import subprocess

import pytest

from tests.support.network import Network
from towline.comm.tls import make_certificate, make_key, pin_of
from towline.coordinator.errors import ApiError
from towline.coordinator.invite_url import Site
from towline.coordinator.listener import Tls

HERE = "https://127.0.0.1:5000"
PIN = "ab" * 32


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    file, key = tmp_path_factory.mktemp("own") / "both.pem", make_key()
    file.write_bytes(make_certificate(key, ["localhost"]) + key)
    return Tls(file, None)


def where(site, url=None, called=HERE, is_proxied=False, pin=None):
    found = site.destination(url, called, is_proxied, pin)
    return found.url, found.pin


def test_the_url_is_the_first_that_is_known_of_four(tls):
    site, public = Site("10.0.0.5", 5000, tls), Site("10.0.0.5", 5000, tls, "https://public.example:8443")
    assert where(public, "given.example", "https://called.example") == ("https://given.example:5000", tls.pin)
    assert where(public, None, "https://called.example") == ("https://public.example:8443", tls.pin)
    assert where(site, None, "https://called.example:444/") == ("https://called.example:444", tls.pin)
    for local in ("localhost", "[::1]", "0.0.0.0", "page.localhost", socket.gethostname(), "", "a b"):
        assert where(site, None, f"https://{local}:5000") == ("https://10.0.0.5:5000", tls.pin)
    assert where(site, "2001:db8::1") == ("https://[2001:db8::1]:5000", tls.pin)


def test_a_proxy_has_a_key_of_its_own(tls):
    plain, encrypted = Site("127.0.0.1", 5000, None), Site("10.0.0.5", 5000, tls)
    assert where(plain, "https://proxy.example/towline/") == ("https://proxy.example/towline", None)
    assert where(plain, f"https://proxy.example#sha256={PIN}") == ("https://proxy.example", PIN)
    assert where(encrypted, None, "https://proxy.example", is_proxied=True) == ("https://proxy.example", None)
    assert where(encrypted, "https://proxy.example", pin=False) == ("https://proxy.example", None)
    assert where(encrypted, "10.0.0.5", "https://proxy.example", is_proxied=True) == ("https://10.0.0.5:5000", tls.pin)
    with pytest.raises(ApiError, match="no key to pin"):
        where(plain, pin=True)


@pytest.mark.parametrize(
    "url",
    ["", "0.0.0.0", "ftp://h", "http://h", "https://ann:hunter2@h", "h?hunter2", "h:99999", "h#sha256=12", "h" * 201],
    ids=lambda url: url[:24],
)
def test_a_url_that_no_worker_could_use_is_refused(tls, url):
    with pytest.raises(ApiError) as refusal:
        where(Site("10.0.0.5", 5000, tls), url)
    assert (refusal.value.problem.status, refusal.value.problem.param) == (400, "url")
    assert "hunter2" not in str(refusal.value)


def test_a_public_certificate_gives_its_name_and_no_pin(certificates, tmp_path, monkeypatch):
    cert = tmp_path / "cert.pem"
    extensions = "subjectAltName=DNS:*.example.org,DNS:head.example.org", "basicConstraints=CA:FALSE"
    command = ["openssl", "req", "-x509", "-key", certificates.key, "-subj", "/CN=head", "-out", cert]
    command += ["-CA", certificates.ca, "-CAkey", certificates.ca_key]
    subprocess.run([*command, *(word for each in extensions for word in ("-addext", each))], check=True)
    site, pin = Site("10.0.0.5", 5000, Tls(cert, certificates.key)), pin_of(ssl.PEM_cert_to_DER_cert(cert.read_text()))
    assert where(site) == ("https://10.0.0.5:5000", pin)  # its authority is a private one

    monkeypatch.setattr("certifi.where", lambda: certificates.ca)
    assert where(site) == ("https://head.example.org:5000", None)
    assert where(site, "other.example.org") == ("https://other.example.org:5000", None)
    assert where(site, "10.0.0.5") == ("https://10.0.0.5:5000", pin)
    assert where(site, pin=True) == ("https://head.example.org:5000", pin)


def test_of_many_addresses_it_takes_the_one_that_other_machines_likely_reach():
    def add(name, address):
        host.run("ip", f"link add {name} up type veth peer name {name}p", f"link set {name}p up")
        host.run("ip", f"address add {address}/24 dev {name}")

    def chosen():
        with host.inside():
            return Site("0.0.0.0", 5000, None).destination(None, "http://127.0.0.1:5000", False, None)

    with Network() as network:
        host = network.add_host()
        host.run("ip", "link set eth0 down")
        with pytest.raises(ApiError, match="no address that workers could dial"):
            chosen()
        for name, address in (("docker0", "172.17.0.1"), ("wg0", "10.8.0.2"), ("lan0", "192.168.7.2")):
            add(name, address)
            assert chosen().url == f"http://{address}:5000"
        add("lan1", "192.168.8.2")
        host.run("ip", "route add default via 192.168.8.1 metric 50")
        assert chosen().url == "http://192.168.8.2:5000"
        assert "also at 192.168.7.2 (lan0), 10.8.0.2 (wg0), 172.17.0.1 (docker0)" in " ".join(chosen().notes)
        host.run("ip", "route add default dev wg0 metric 1")
        assert chosen().url.startswith("http://192.168.")
