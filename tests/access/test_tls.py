import subprocess

import pytest
import requests

from tests.support.cluster import Cluster
from tests.support.command import towline
from towline.client import Client, Refused, TowlineError, Unavailable
from towline.comm.http import Connection, Target, pinned
from towline.coordinator.listener import ListenError, load_tls


@pytest.fixture(scope="module")
def secure(tmp_path_factory, certificates):
    with Cluster(tmp_path_factory.mktemp("secure")) as cluster:
        flags = ["--tls-cert", certificates.cert, "--tls-key", certificates.key, "--no-relay"]
        coordinator = cluster.start_command("coordinator", "--port", cluster.port, "--state", cluster.state, *flags)
        coordinator.says("Coordinator at https://")
        cluster.url = f"https://localhost:{cluster.port}"
        yield cluster


def test_callers_that_are_given_the_authority_trust_the_coordinator(secure, certificates, monkeypatch):
    id = Client(secure.url, ca_file=certificates.ca).submit("Hello")
    assert id in towline(secure, "status", "--ca-file", certificates.ca).out
    monkeypatch.setenv("TOWLINE_CA_FILE", str(certificates.ca))
    assert Client(secure.url).get(id).preview == "Hello"


def test_an_unknown_authority_or_another_name_is_refused_without_a_retry(secure, certificates):
    with pytest.raises(Refused, match=r"not trusted: unable to get local issuer.*--ca-file"):
        Client(secure.url).submit("Hello")
    with pytest.raises(Refused, match="not trusted: IP address mismatch"):
        Client(f"https://127.0.0.1:{secure.port}", ca_file=certificates.ca).submit("Hello")


def test_a_worker_joins_only_a_coordinator_that_it_trusts(secure, certificates):
    doubter = secure.start_command("worker", "--coordinator", secure.url, "--model", "not/opened")
    assert doubter.exit_code() == 1
    assert doubter.says("is not trusted")
    worker = secure.start_command("worker", "--coordinator", secure.url, "--ca-file", certificates.ca, "--threads", 1)
    assert worker.says("Joined https://")


def test_a_pin_admits_its_certificate_and_no_other(secure, certificates):
    url = f"https://127.0.0.1:{secure.port}"
    assert Connection(pinned(url, load_tls(certificates.cert, certificates.key).pin)).call("GET", "/health").ok
    with pytest.raises(Refused, match="has another key than the one pinned"):
        Connection(pinned(url, load_tls(certificates.ca, certificates.ca_key).pin)).call("GET", "/health")


def test_the_wrong_scheme_is_named(secure, keyless):
    plain = f"http://localhost:{secure.port}"
    with pytest.raises(Refused, match=r"starts with https://.*--no-tls.*with its --state"):
        Client(plain).submit("Hello")
    answer = requests.post(f"{plain}/v1/completions", data=bytes(4 << 20), timeout=60)
    assert (answer.status_code, answer.json()["error"]["code"]) == (400, "tls_required")
    connection = Connection(keyless.url)
    connection.call("GET", "/health")
    connection.target = Target.parse(plain)  # as if it had been restarted with TLS, which may be undone
    with pytest.raises(Unavailable, match="--no-tls"):
        connection.call("GET", "/health")
    with pytest.raises(Refused, match="does not speak TLS"):
        Client(f"https://127.0.0.1:{keyless.port}").submit("Hello")


def test_files_that_cannot_be_used_are_named(certificates, tmp_path):
    locked = tmp_path / "locked.key"
    subprocess.run(
        ["openssl", "pkey", "-in", certificates.key, "-out", locked, "-aes128", "-passout", "pass:word"], check=True
    )
    for cert, key, complaint in [
        (None, certificates.key, "--tls-key needs --tls-cert"),
        (certificates.cert, None, "Give --tls-key its private key"),
        (certificates.cert, certificates.ca_key, "mismatch"),
        (certificates.key, certificates.cert, "holds no PEM certificate"),
        (certificates.cert, tmp_path / "absent", "Cannot read .*absent"),
        (certificates.cert, locked, "has a password"),
    ]:
        with pytest.raises(ListenError, match=complaint):
            load_tls(cert, key)
    with pytest.raises(TowlineError, match="holds no PEM certificate"):
        Client(ca_file=certificates.key)


def test_one_file_as_windows_saves_it_can_hold_both_certificate_and_key(certificates, tmp_path):
    both = tmp_path / "both.pem"
    both.write_text(certificates.cert.read_text() + certificates.key.read_text(), "utf-8-sig", newline="\r\n")
    assert load_tls(both, None).pin == load_tls(certificates.cert, certificates.key).pin
