"""What a coordinator makes for itself, where it keeps it, and when it makes it again."""

import socket
import ssl
from contextlib import closing
from datetime import timedelta
from types import SimpleNamespace

import pytest
from cryptography import x509

from towline.comm import tls
from towline.comm.local import read_record
from towline.comm.secrets import API_KEY, JOIN_TOKEN
from towline.coordinator.identity import Given, Identity, forget
from towline.coordinator.listener import ListenError, Security, as_url, listen
from towline.coordinator.store.database import open_database
from towline.coordinator.store.errors import StoreError
from towline.coordinator.store.invites import InviteStore, IssuedInvite
from towline.coordinator.store.keys import Key, KeyStore


@pytest.fixture
def engine(tmp_path):
    with open_database(tmp_path) as engine:
        yield engine


def settle(state, engine, host="0.0.0.0", keys=(), tokens=(), **options):
    with closing(listen(host, 0)) as listener:
        identity = Identity(Given(keys, tokens, Security(**options)), host, listener, state, engine)
        with identity.announced():
            made = read_record(state).secrets
    pin, certificate = identity.tls and identity.tls.pin, identity.tls and identity.tls.certificate.read_bytes()
    return SimpleNamespace(made=made, pin=pin, certificate=certificate, identity=identity)


@pytest.fixture
def start(tmp_path, engine):
    return lambda **options: settle(tmp_path, engine, **options)


def test_it_makes_only_what_it_needs_and_was_not_given(start, engine):
    both = {API_KEY, JOIN_TOKEN}

    def check(*cases):
        for options, made, encrypted in cases:
            run = start(**options)
            assert (set(run.made), run.identity.url.startswith("https:")) == (made, encrypted), options
            assert bool(run.identity.access.users) == (API_KEY in made or "keys" in options)
            assert bool(run.identity.access.workers) == (JOIN_TOKEN in made or "tokens" in options)

    check(
        ({}, both, True),
        ({"keys": ["k"]}, {JOIN_TOKEN}, True),
        ({"tokens": ["t"]}, {API_KEY}, True),
        ({"keys": ["k"], "tokens": ["t"]}, set(), True),
        ({"no_tls": True}, both, False),
        ({"insecure": True}, set(), False),
        ({"host": "127.0.0.1"}, set(), False),
        ({"host": "127.0.0.1", "keys": ["k"]}, set(), False),
        ({"host": "127.0.0.1", "public_url": ["https://example.org/towline"]}, both, False),
    )
    InviteStore(engine).add(IssuedInvite("inv", b"digest", "http://a", 0, None, revoked=1))
    check(
        ({"host": "127.0.0.1"}, set(), False),
        ({"insecure": True}, set(), False),
        ({"host": "127.0.0.1", "keys": ["k"]}, {JOIN_TOKEN}, False),
        ({"insecure": True, "keys": ["k"]}, {JOIN_TOKEN}, False),
    )
    KeyStore(engine).add(Key("alice", "user", b"digest", 0))
    check(
        ({"host": "127.0.0.1"}, both, False),
        ({"host": "127.0.0.1", "keys": ["k"]}, {JOIN_TOKEN}, False),
        ({"insecure": True}, both, False),
    )


def test_a_given_secret_shuts_out_the_one_that_was_made(start):
    made, access = start().made, start(keys=["k"], tokens=["t"]).identity.access
    assert access.users.find("k") and access.workers.find("t")
    assert not access.users.find(made[API_KEY]) and not access.workers.find(made[JOIN_TOKEN])


def test_the_store_alone_keeps_the_certificate_and_the_token_but_not_the_operator_key(tmp_path, database_url):
    with open_database(tmp_path, database_url) as engine:
        first = settle(tmp_path / "one", engine)
    with open_database(tmp_path, database_url) as engine:
        again, elsewhere = settle(tmp_path / "one", engine), settle(tmp_path / "other", engine)
    assert (again.made, again.certificate) == (first.made, first.certificate)
    assert (elsewhere.made[JOIN_TOKEN], elsewhere.certificate) == (first.made[JOIN_TOKEN], first.certificate)
    assert elsewhere.made[API_KEY] != first.made[API_KEY]
    assert {file.stat().st_mode & 0o777 for file in (tmp_path / "one").iterdir()} == {0o600}


def test_each_secret_is_replaced_alone(start, tmp_path, engine):
    def parts(run):
        return {"operator-key": run.made[API_KEY], "join-token": run.made[JOIN_TOKEN], "tls-key": run.pin}

    for name in parts(start()):
        before = parts(start())
        assert forget(name, tmp_path, engine) and not forget(name, tmp_path, engine)
        assert [each for each, value in parts(start()).items() if value != before[each]] == [name]


def test_the_certificate_is_issued_again_only_for_a_new_name_or_near_its_end(start, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(tls, "_LIFETIME", timedelta(days=30))
        old = start()
    first = start()
    assert first.certificate != old.certificate and start().certificate == first.certificate
    assert {"localhost", "127.0.0.1", socket.gethostname().lower()} <= set(tls.hosts_of(first.certificate))

    named = start(public_url=["Bücher.example:8443", "203.0.113.7"])
    assert named.identity.public_url == "https://xn--bcher-kva.example:8443"
    added = set(tls.hosts_of(named.certificate)) ^ set(tls.hosts_of(first.certificate))
    assert added == {"xn--bcher-kva.example", "203.0.113.7"}
    assert start().certificate == named.certificate

    monkeypatch.setattr(socket, "gethostname", lambda: "new-container")
    assert start(public_url=["203.0.113.7"]).certificate == named.certificate
    assert "new-container" in tls.hosts_of((moved := start()).certificate)
    assert old.pin == first.pin == named.pin == moved.pin


def test_the_certificate_is_no_authority(start):
    extensions = x509.load_pem_x509_certificate(start().certificate).extensions
    assert not extensions.get_extension_for_class(x509.BasicConstraints).value.ca
    assert not extensions.get_extension_for_class(x509.KeyUsage).value.key_cert_sign
    assert ssl.create_default_context(cadata=start().certificate.decode()).get_ca_certs() == []


def test_a_folder_that_cannot_be_written_matters_only_if_something_is_made(tmp_path, engine):
    (folder := tmp_path / "file").touch()
    with pytest.raises(StoreError, match="Choose another --state"):
        settle(folder, engine)
    with closing(listen("127.0.0.1", 0)) as listener:
        identity = Identity(Given([], [], Security()), "127.0.0.1", listener, folder, engine)
        with identity.announced():
            assert read_record(folder) is None


@pytest.mark.parametrize(
    ("text", "url"),
    [
        ("example.org", "https://example.org:5000"),
        ("example.org.:443/", "https://example.org:443"),
        ("2001:DB8::7", "https://[2001:db8::7]:5000"),
        ("[2001:db8::7]:80", "https://[2001:db8::7]:80"),
        ("http://example.org/towline/", "http://example.org/towline"),
    ],
)
def test_a_public_name_becomes_a_url(text, url):
    assert as_url(text, 5000, True) == url


@pytest.mark.parametrize("text", ["", "0.0.0.0", "a b", "*.a.org", "a:port", "1.2.3.999", "ftp://a", "http://u:hush@a"])
def test_a_public_url_that_no_machine_could_dial_is_refused(text):
    with pytest.raises(ListenError, match="--public-url takes") as error:
        Security(public_url=[text]).load_tls()
    assert "hush" not in str(error.value)


def test_no_tls_does_not_go_with_a_certificate(tmp_path):
    with pytest.raises(ListenError, match="Leave one out"):
        Security(tls_cert=tmp_path, no_tls=True).load_tls()
