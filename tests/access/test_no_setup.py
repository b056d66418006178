"""`towline coordinator --host 0.0.0.0` with no other option, and the commands that find it."""

import os
import pickle
import re
import socket
import ssl
import subprocess
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import requests

from tests.support.cluster import Cluster
from tests.support.command import towline
from towline.client import Client, Refused, TowlineError, Unavailable
from towline.comm import local
from towline.comm.http import Connection, Target, pinned
from towline.comm.local import Running, announce, connect, read_record
from towline.comm.secrets import API_KEY, JOIN_TOKEN
from towline.scripts.commands.coordinator import forget
from towline.scripts.console import CommandError

pytestmark = pytest.mark.filterwarnings("error::urllib3.exceptions.InsecureRequestWarning")


def start_exposed(cluster, *flags):
    options = ["--host", "0.0.0.0", "--port", cluster.port, "--state", cluster.state]
    cluster.coordinator = cluster.start_command("coordinator", *options, *flags)
    cluster.coordinator.says("towline keys add NAME")
    return read_record(cluster.state)


@pytest.fixture(scope="module")
def exposed(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("home") / ".local/state/towline") as cluster:
        cluster.record = start_exposed(cluster)
        cluster.certificate = cluster.state / "certificate.pem"
        yield cluster


@contextmanager
def stranger_at(port, context=None):
    """Another server. Yields what it hears."""
    heard = []

    def serve():
        with suppress(OSError):
            while True:
                caller = server.accept()[0]
                with suppress(OSError), context.wrap_socket(caller, server_side=True) if context else caller as peer:
                    heard.append(peer.recv(65536))

    with socket.create_server(("127.0.0.1", port)) as server:
        (thread := threading.Thread(target=serve, daemon=True)).start()
        yield heard
        server.shutdown(socket.SHUT_RDWR)
        thread.join(60)


def test_it_says_how_to_go_on_and_shows_no_secret(exposed):
    said = "\n".join(exposed.coordinator.lines)
    assert f"towline invite --state {exposed.state}" in said and str(exposed.certificate) in said
    assert Target.parse(exposed.record.url).pin in said
    assert not [secret for secret in exposed.record.secrets.values() if secret in said + repr(exposed.record)]
    key = Path(re.search(r"operator key is in (\S+)\.", said)[1]).read_text().strip()
    assert key == exposed.record.secrets[API_KEY]
    assert not [file for file in exposed.state.glob("towline.db*") if key.encode() in file.read_bytes()]


def test_strangers_are_refused(exposed):
    for path, remedy in [("/jobs", "TOWLINE_API_KEY"), ("/workers/protocol", "an invite in TOWLINE_INVITE")]:
        answer = requests.get(f"https://localhost:{exposed.port}{path}", verify=str(exposed.certificate), timeout=60)
        assert answer.status_code == 401 and remedy in answer.json()["error"]["message"]


def test_strict_verification_accepts_its_certificate(exposed):
    context = ssl.create_default_context(cafile=exposed.certificate)
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    plain = socket.create_connection(("127.0.0.1", exposed.port))
    with context.wrap_socket(plain, server_hostname=socket.gethostname()) as secure:
        assert ("IP Address", "127.0.0.1") in secure.getpeercert()["subjectAltName"]


def test_commands_find_it_by_its_port_its_state_or_the_default_state(exposed, monkeypatch):
    id = Client(state=exposed.state).submit("Hello")
    assert id in towline(exposed, "status").out  # by http:// and its port
    for url in (f"https://localhost:{exposed.port}/v1", f"{socket.gethostname()}:{exposed.port}", exposed.record.url):
        assert pickle.loads(pickle.dumps(Client(url))).get(id).preview == "Hello"
    with monkeypatch.context() as patch:
        patch.setenv("TOWLINE_COORDINATOR", "127.0.0.1:1")
        assert Client(state=exposed.state).get(id).preview == "Hello"
    monkeypatch.setenv("TOWLINE_STATE", str(exposed.state))
    assert Client().get(id).preview == "Hello"
    monkeypatch.delenv("TOWLINE_STATE")
    monkeypatch.setenv("HOME", str(exposed.state.parents[2]))
    monkeypatch.setattr(local, "_states_at", lambda port: [])  # a real one may have the default port
    assert Client().get(id).preview == "Hello"


def test_a_worker_finds_only_the_join_token(exposed):
    connection = connect(exposed.url, needs=JOIN_TOKEN)
    assert connection.call("GET", "/workers/protocol").ok
    with pytest.raises(Refused, match="API key is wrong"):
        connection.call("GET", "/jobs")


@pytest.mark.parametrize(
    ("own_url", "token", "called"),
    [
        (pinned("https://127.0.0.1:1", "0" * 64), None, "https://alpha.test:1"),
        ("http://127.0.0.1:1", "given", "http://alpha.test:1"),
        ("http://127.0.0.1:1", None, "http://127.0.0.1:1"),  # the name could lead the token elsewhere
    ],
)
def test_a_worker_keeps_the_name_that_picks_its_interface(tmp_path, monkeypatch, own_url, token, called):
    monkeypatch.setattr(local, "_POINTERS", str(tmp_path / "pointers"))
    with announce(tmp_path, Running(own_url, ["alpha.test"], {API_KEY: "key", JOIN_TOKEN: "found"}, True)):
        target = connect("http://alpha.test:1", token, needs=JOIN_TOKEN).target
        assert (target.url, target.secret, target.pin) == (called, token or "found", Target.parse(own_url).pin)
        assert connect("http://alpha.test:1").target.pinned_url == own_url


def test_what_is_given_wins(exposed, certificates):
    with pytest.raises(Refused, match="API key is wrong"):
        Client(exposed.url, api_key="wrong").submit("Hello")
    with pytest.raises(Refused, match="is not trusted"):
        Client(f"https://localhost:{exposed.port}", ca_file=certificates.ca).submit("Hello")
    with pytest.raises(Refused, match="another key than the one pinned"):
        Client(pinned(f"localhost:{exposed.port}", "0" * 64)).submit("Hello")
    assert Client(f"localhost:{exposed.port}", ca_file=exposed.certificate).submit("Hello")


def test_no_secret_is_found_for_another_port_host_or_network(exposed, monkeypatch):
    for url in (f"127.0.0.1:{exposed.port + 1}", f"127.0.0.2:{exposed.port}", f"other.test:{exposed.port}"):
        assert connect(url, state=exposed.state).target == Target.parse(url)
    monkeypatch.setattr(local, "_network", lambda: "another machine that shares the folder")
    monkeypatch.setenv("TOWLINE_STATE", str(exposed.state))
    assert connect(exposed.url).target.secret is None


def test_a_socket_is_verified_as_a_call_is(exposed):
    with Connection(exposed.record.url).open_socket(["http/1.1"]) as opened:
        opened.sendall(b"GET /health HTTP/1.0\r\n\r\n")
        assert opened.recv(12) == b"HTTP/1.1 200"
    for url in (f"https://127.0.0.1:{exposed.port}", pinned(f"127.0.0.1:{exposed.port}", "0" * 64)):
        with pytest.raises(Refused):
            Connection(url).open_socket()


def test_a_server_with_another_key_hears_nothing(exposed, cluster, certificates):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificates.cert, certificates.key)
    client = Client(exposed.record.url.replace(f":{exposed.port}#", f":{cluster.port}#"), api_key="hush")
    with stranger_at(cluster.port, context) as heard, pytest.raises(Refused, match="another key"):
        client.submit("Hello")
    assert not any(heard)


def test_without_tls_a_found_secret_goes_to_no_later_holder_of_the_port(cluster):
    early = connect(state=cluster.state)
    with pytest.raises(Unavailable, match="No coordinator is running with its state in"):
        early.call("GET", "/jobs")
    key = start_exposed(cluster, "--no-tls").secrets[API_KEY]
    assert cluster.coordinator.says("TLS is off")
    assert early.call("GET", "/jobs").ok and cluster.get("/jobs").status_code == 401

    cluster.coordinator.kill()
    assert key in (cluster.state / "running.json").read_text()
    with stranger_at(cluster.port) as heard:
        for connection in (early, connect(cluster.url, state=cluster.state)):
            with pytest.raises(Unavailable):
                connection.call("GET", "/jobs")
    assert b"GET /jobs" in b"".join(heard) and key.encode() not in b"".join(heard)

    assert cluster.start_command("forget", "operator-key", "--state", cluster.state).exit_code() == 0
    assert start_exposed(cluster).secrets[API_KEY] != key
    assert early.call("GET", "/jobs").ok and early.url.startswith("https:")


@pytest.mark.parametrize(
    ("state", "complaint"), [("~no-such-user/state", "There is no home folder"), ("typo", "No store can be read")]
)
def test_forget_makes_no_store_for_a_wrong_folder(tmp_path, monkeypatch, state, complaint):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(CommandError, match=complaint):
        forget("tls-key", Path(state))
    assert not any(tmp_path.iterdir())


def test_a_folder_of_pointers_that_others_can_write_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setattr(local, "_POINTERS", str(tmp_path / "pointers"))
    with announce(tmp_path, Running("http://127.0.0.1:1", ["127.0.0.1"], {API_KEY: "found"}, True)):
        assert connect("127.0.0.1:1").target.secret == "found"
        (tmp_path / "pointers").chmod(0o777)
        assert connect("127.0.0.1:1").target.secret is None
    assert [each.name for each in tmp_path.rglob("*")] == ["pointers"]


@pytest.mark.parametrize(
    ("url", "complaint"), [("https://a#sha256=12ab", "is not whole"), (pinned("http://a", "0" * 64), "only TLS")]
)
def test_a_pin_that_would_check_nothing_is_refused(url, complaint):
    with pytest.raises(TowlineError, match=complaint):
        Connection(url)


@pytest.mark.parametrize("program", ["curl", "python"])
def test_the_manuals_recipes_trust_it(exposed, program):
    page = (Path(__file__).parents[2] / "docs/security.md").read_text()
    pattern = r"^curl --cacert .*" if program == "curl" else r"(?s)(?<=```python\n).*?(?=```)"
    recipe = re.search(pattern, page, re.MULTILINE)[0].replace("alpha:5000", f"127.0.0.1:{exposed.port}")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(exposed.state)
        patch.setenv(API_KEY, exposed.record.secrets[API_KEY])
        if program == "curl":
            assert b'"data":[]' in subprocess.check_output(["bash", "-c", recipe], env=os.environ)
        else:
            exec(recipe, names := {})
            with names["client"] as client:
                assert client.models.list().data == []
