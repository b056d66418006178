"""`towline invite`, and what an invite's holder can and cannot do, on a real coordinator."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec import msgpack
from msgspec.structs import replace

from tests.support.cluster import wait_for
from tests.support.command import towline
from tests.support.invites import make_invite
from tests.support.messages import make_metadata, make_profile, make_worker
from tests.support.nginx import Nginx
from tests.support.users import OPERATOR_KEY, WORKERS_TOKEN, bearer, guarded_cluster
from towline.comm.http import Connection, Refused
from towline.comm.invite import Invite, parse_invite
from towline.comm.messages import Failure, Link, MetadataUpload, ModelStatus, Poll, Report, Results
from towline.worker.coordinator_client import CoordinatorClient


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    with guarded_cluster(tmp_path_factory.mktemp("invites")) as cluster:
        yield cluster.start_coordinator("--silence-timeout", 120)


@pytest.fixture
def command(guarded, monkeypatch):
    monkeypatch.setenv("TOWLINE_API_KEY", OPERATOR_KEY)
    return lambda *arguments: towline(guarded, "invite", *arguments)


def client(cluster, secret):
    return CoordinatorClient(Connection(cluster.url, secret))


def code_of(call, *arguments):
    with pytest.raises(Refused) as refusal:
        call(*arguments)
    return refusal.value.code


def listed(cluster, id):
    return next(each for each in cluster.get("/invites").json()["data"] if each["id"] == id)


def serve_alone(cluster, secret, id):
    """A one-stage pipeline of a model named as the worker. Returns its info, its report and its epoch."""
    worker, info = client(cluster, secret), make_worker(id, model=id, stages=1, id_lock="lock")
    statuses = {id: ModelStatus("f", make_profile())}
    report = Report(worker=id, incarnation=info.incarnation, serial=1, state="spare", model_statuses=statuses)
    worker.join(info)
    worker.upload(MetadataUpload(report, id, make_metadata(fingerprint="f")))
    epoch = wait_for(lambda: worker.poll(Poll(report, [], "")).assignment).epoch
    return info, replace(report, serial=2, state="loading", epoch=epoch), epoch


def test_the_command_prints_the_invite_alone_then_lists_and_revokes_it(guarded, command):
    made = command()
    invite, (entry, *_) = parse_invite(made.out, "It"), json.loads(command("--list", "--json").out)["data"][::-1]
    assert (made.code, made.out, invite.url) == (0, invite.encode() + "\n", guarded.url)
    assert entry["expires"] - entry["created"] == pytest.approx(86400)
    assert all(words in made.err for words in (entry["id"], "can join until", "TOWLINE_INVITE", "only on loopback"))
    client(guarded, invite.bearer(b"key")).join(make_worker("odd\x1b[2J"))
    assert "odd\\x1b[2J" in next(line for line in command("--list").out.splitlines() if f"{entry['id']}  open" in line)
    assert command("--revoke", entry["id"]).out == f"Invite {entry['id']} is revoked. Removed odd\\x1b[2J.\n"
    assert f"{entry['id']}  revoked" in command("--list").out

    kept = b"".join(file.read_bytes() for file in guarded.state.iterdir()) + "".join(guarded.coordinator.lines).encode()
    secrets = invite.token, invite.token.hex().encode(), invite.bearer(b"key")[-64:].encode(), made.out[20:60].encode()
    assert entry["id"].encode() in kept and not any(secret in kept for secret in secrets)


@pytest.mark.parametrize(("given", "seconds"), [("90s", 90), ("1h30m", 5400), ("2 Days", 172800), ("never", None)])
def test_expires_takes_a_duration_or_never(command, given, seconds):
    made = json.loads(command("--expires", given, "--json").out)
    assert (made["expires"] and round(made["expires"] - made["created"])) == seconds


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        *((["--expires", given], "is no duration") for given in ("7", "0h", "-1d", "1mo", "9999w", "")),
        (["--list", "--expires", "1h"], "do not go together"),
        (["--revoke", "inv-absent"], "No invite has that id"),
        (["--revoke", "../keys/ann"], "takes an invite's id"),
    ],
)
def test_bad_options_are_refused_by_name(command, arguments, complaint):
    outcome = command(*arguments)
    assert outcome.code and not outcome.out and complaint in outcome.err


def test_behind_a_proxy_it_has_the_url_that_the_page_is_at(guarded):
    with Nginx(guarded.port, prefix="/llm") as nginx:
        page = {"Origin": "https://proxy.example", "Referer": "https://proxy.example/llm/?tab=join"}
        made = Connection(nginx.url, OPERATOR_KEY).call("POST", "/invites", json={}, headers=page).json()
    assert (made["url"], made["pin"]) == ("https://proxy.example/llm", None)
    forwarded = {"X-Forwarded-Proto": "https", "Host": "proxy.example"}
    assert guarded.post("/invites", {}, headers=forwarded).json()["url"] == "https://proxy.example"


def test_even_with_no_keys_each_refusal_is_its_own_and_an_invite_is_only_for_workers(keyless):
    good, expired, revoked = make_invite(keyless), make_invite(keyless, expires_in=1e-6), make_invite(keyless)
    keyless.request("DELETE", f"/invites/{revoked.id}").raise_for_status()
    wrong = Invite(keyless.url, bytes(16)).bearer(b"key")
    secrets = wrong, expired.bearer(), revoked.bearer(), good.bearer()[:-1], good.text
    codes = [code_of(client(keyless, secret).join, make_worker("a")) for secret in secrets]
    assert codes == ["invalid_invite", "invite_expired", "invite_revoked", "invalid_invite", "invalid_join_token"]
    assert keyless.get("/workers/protocol", headers=bearer(good.bearer())).ok
    assert keyless.get("/jobs", headers=bearer(good.bearer())).status_code == 401


def test_with_no_keys_there_is_no_invite_for_other_machines(keyless):
    assert "has no keys" in keyless.post("/invites", {}).json()["notes"][-1]
    refusal = keyless.post("/invites", {"url": "https://proxy.example"})
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (409, "no_operator_key")


def test_nobody_speaks_as_a_worker_that_joined_with_another_secret(guarded):
    invite, other = make_invite(guarded), make_invite(guarded)
    info, report, epoch = serve_alone(guarded, invite.bearer(), "victim")
    failed, part = replace(report, serial=9, state="failed"), {"sender": "s", "message": "m"}
    message = msgpack.encode(report)

    def post(secret, route, offset, data):
        query = part | {"offset": offset}
        return guarded.request("POST", f"/workers/{route}", bearer(secret), params=query, data=data).status_code

    assert post(invite.bearer(), "part", 0, message[:9]) == 204
    for secret in (other.bearer(), invite.bearer("another machine"), WORKERS_TOKEN):
        stranger = client(guarded, secret)
        calls = [(stranger.report, failed), (stranger.leave, failed), (stranger.poll, Poll(failed, [], ""))]
        calls += [(stranger.deliver, Results(epoch, [], [Failure("job", "forged")]))]
        calls += [(stranger.upload, MetadataUpload(failed, "victim", make_metadata()))]
        assert [code_of(*call) for call in calls] == ["other_worker"] * len(calls)
        assert code_of(stranger.join, info) == code_of(stranger.join, replace(info, incarnation="new")) == "id_in_use"
        assert post(secret, "report", 9, message[9:]) == 503
    assert post(invite.bearer(), "report", 9, message[9:]) == 204
    assert [each["workers"] for each in guarded.view()["pipelines"] if each["epoch"] == epoch] == [["victim"]]

    client(guarded, other.bearer()).join(make_worker("liar", invite=invite.id))
    assert (listed(guarded, invite.id)["workers"], listed(guarded, other.id)["workers"]) == (["victim"], ["liar"])


def test_numbers_that_would_stop_placement_for_everyone_are_refused(guarded):
    worker = client(guarded, make_invite(guarded).bearer())
    with pytest.raises(Refused, match="stages"):
        worker.join(make_worker("odd", stages=-1))
    report = Report(worker="odd", incarnation="first", serial=1, state="spare")
    for name, value in [("layer_seconds", 0.0), ("layer_seconds", math.nan), ("head_seconds", math.inf), ("share", -1)]:
        with pytest.raises(Refused, match=name):
            worker.report(replace(report, model_statuses={"m": ModelStatus("f", make_profile(**{name: value}))}))
    with pytest.raises(Refused, match="delay"):
        worker.report(replace(report, links=[Link("peer", math.nan)]))


def test_revoking_refuses_a_waiting_poll_and_results(guarded):
    invite = make_invite(guarded)
    _, report, epoch = serve_alone(guarded, invite.bearer(), "leaving")
    worker = client(guarded, invite.bearer())
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(worker.poll, Poll(replace(report, detail="polling"), [], ""))
        wait_for(lambda: any(each["detail"] == "polling" for each in guarded.view()["workers"]))
        assert guarded.request("DELETE", f"/invites/{invite.id}").json()["workers"] == ["leaving"]
        assert code_of(waiting.result) == "invite_revoked"
    assert code_of(worker.deliver, Results(epoch, [], [])) == "invite_revoked"
    assert epoch not in [each["epoch"] for each in guarded.view()["pipelines"]]
