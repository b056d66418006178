"""Users' keys, and the ways in which one user's data could reach another. test_route_table.py has the plain ones."""

import io
import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import requests

from tests.support.batches import ended, numbered_requests, openai_client, read_lines, start_batch
from tests.support.cluster import wait_for
from tests.support.command import towline
from tests.support.messages import make_worker
from tests.support.users import (
    OPERATOR_KEY,
    add_user,
    bearer,
    create_batch,
    guarded_cluster,
    start_response,
    upload,
    with_key,
)
from towline.client import Client, Flow, Step
from towline.comm.http import Unavailable
from towline.comm.local import connect
from towline.comm.messages import Report
from towline.comm.secrets import API_KEY, JOIN_TOKEN
from towline.coordinator.store.files import INLINE_BYTES
from towline.worker.coordinator_client import CoordinatorClient

NUMBERS = itertools.count()


@pytest.fixture(scope="module")
def operator(tmp_path_factory, tiny_model):
    with guarded_cluster(tmp_path_factory.mktemp("users")) as cluster:
        cluster.start_coordinator("--silence-timeout", 120).start_pipeline(tiny_model, 1, "--served-name", "tiny")
        yield with_key(cluster, OPERATOR_KEY)
        assert not [line for line in cluster.coordinator.lines if "Traceback" in line or "ERROR" in line]


def new_user(operator, prefix):
    user = add_user(operator, name := f"{prefix}{next(NUMBERS)}")
    user.name = name
    return user


@pytest.fixture
def ann(operator):
    return new_user(operator, "ann")


@pytest.fixture
def bob(operator):
    return new_user(operator, "bob")


def run(caller, *arguments):
    with mock.patch.dict("os.environ", {API_KEY: caller.key}):
        return towline(caller, *arguments)


def ids(caller, path, **params):
    return [item["id"] for item in caller.get(path, params=params).json()["data"]]


def code(response):
    return response.status_code, response.json()["error"]["code"]


def test_keys_are_added_listed_and_revoked_by_commands(operator):
    added = run(operator, "keys", "add", "carol@example.org")
    carol = with_key(operator, added.out.removesuffix("\n"))
    assert carol.get("/me").json() == {"role": "user", "user": "carol@example.org"}
    assert "has a key already" in run(operator, "keys", "add", "carol@example.org").err
    listed = run(operator, "keys", "list").out
    assert "carol@example.org" in listed and carol.key not in listed + added.err
    assert not [path for path in operator.state.glob("towline.db*") if carol.key.encode() in path.read_bytes()]
    assert "needs an operator's key" in run(carol, "keys", "add", "dave").err

    job = carol.submit(prompt="Kept", model="absent")
    assert run(operator, "keys", "revoke", "carol@example.org").code == 0
    assert code(carol.get("/jobs")) == (401, "invalid_api_key")
    for name in ("carol@example.org", "../cluster/stop", "a?b"):
        assert "There is no key called" in run(operator, "keys", "revoke", name).err
    assert "not their key" in run(operator, "keys", "revoke", carol.key).err
    assert add_user(operator, "carol@example.org").job(job)["status"] == "submitted"
    assert not carol.get("/jobs").ok


@pytest.mark.parametrize("name", ["", "Ann", "-a", "..", "a b", "a/b", "a\n", "a\0", "änn", "a" * 65, 7])
def test_a_bad_name_is_refused(operator, name):
    refusal = operator.post("/keys", {"name": name})
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "name")


def test_a_coordinator_without_an_operators_key_makes_no_keys(keyless):
    outcome = towline(keyless, "keys", "add", "ann")
    assert (outcome.code, outcome.out) == (1, "") and "no operator's key" in outcome.err
    assert keyless.get("/me").json() == {"role": "operator", "user": None}


@pytest.mark.parametrize(("route", "body"), [("/keys", {"name": "ann"}), ("/invites", {})])
def test_the_first_key_or_invite_makes_a_join_token_that_workers_on_the_machine_find(tmp_path, route, body):
    with guarded_cluster(tmp_path) as cluster:
        cluster.start_coordinator(env={JOIN_TOKEN: ""})
        local = CoordinatorClient(connect(cluster.url, needs=JOIN_TOKEN))
        local.join(make_worker("local"))
        local.join(make_worker("far", coordinator_address="192.0.2.1"))
        refusal = cluster.post(route, body)
        assert code(refusal) == (409, "no_join_token") and "shut out worker far" in refusal.text
        local.leave(Report(worker="far", incarnation="first", serial=1, state="spare"))

        made = cluster.post(route, body).json()
        for headers in ({"Authorization": None}, bearer(made.get("key"))):
            assert code(cluster.get("/workers/protocol", headers=headers)) == (401, "invalid_join_token")
        report = Report(worker="local", incarnation="first", serial=1, state="starting")
        with pytest.raises(Unavailable):  # which a worker tries again, unlike a refusal
            local.report(report)
        local.report(report)


def test_a_stored_operators_key_can_revoke_itself(operator):
    olga = with_key(operator, run(operator, "keys", "add", "olga", "--operator").out.strip())
    assert olga.get("/me").json() == {"role": "operator", "user": None}
    assert olga.request("DELETE", "/keys/olga").json()["revoked"]
    assert olga.get("/me").status_code == 401


def test_two_headers_must_not_name_two_callers(operator, ann, bob):
    for other in (bob, operator):
        for first, second in itertools.permutations([ann.key, other.key]):
            assert code(ann.get("/me", headers=bearer(first) | {"x-api-key": second})) == (401, "invalid_api_key")
    for first, second in [(ann.key, ann.key), (ann.key, "sk-other"), ("sk-other", ann.key)]:
        assert ann.get("/me", headers=bearer(first) | {"x-api-key": second}).json()["user"] == ann.name


def test_every_kind_of_call_belongs_to_its_caller(operator, ann, bob):
    chat = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    ann.complete(prompt="Hi", max_tokens=1)
    assert ann.post("/v1/chat/completions", chat).ok and ann.post("/v1/messages", chat).ok
    assert start_response(ann, background=False).ok
    assert [job["user"] for job in ann.get("/jobs").json()["data"]] == [ann.name] * 4
    assert ids(operator, "/jobs", user=ann.name) == ids(ann, "/jobs")
    assert ids(bob, "/jobs") == []


def test_lists_searches_and_counts_hold_only_ones_own_jobs(operator, ann, bob):
    hers, his, theirs = (each.submit(prompt="A needle", model="absent") for each in (ann, bob, operator))
    for filters in ({}, {"status": "submitted"}, {"model": "absent"}, {"search": "needle"}, {"user": bob.name}):
        assert ids(bob, "/jobs", **filters) == [his]
        assert bob.get("/jobs/counts", params=filters).json() == {"submitted": 1}
    assert ids(bob, "/jobs", search=hers) == []
    assert code(bob.get("/jobs", params={"after": theirs})) == (404, "job_not_found")
    assert code(bob.get(f"/jobs/{hers}", params={"wait": 600})) == (404, "job_not_found")
    assert code(bob.post(f"/jobs/{hers}/cancel")) == (404, "job_not_found")
    for path in ("/jobs", "/jobs/counts", "/v1/files", "/v1/batches"):
        for name in (ann.name, ""):
            assert code(bob.get(path, params={"user": name})) == (403, "operator_only")

    seen = operator.get("/jobs", params={"search": "needle", "status": "submitted"}).json()["data"]
    assert [(job["id"], job["user"]) for job in seen] == [(theirs, None), (his, bob.name), (hers, ann.name)]
    assert ids(operator, "/jobs", search="needle", user="") == [theirs]
    assert operator.get("/jobs/counts", params={"user": ann.name}).json() == {"submitted": 1}


def test_an_idempotency_key_is_its_owners_alone(operator, ann, bob):
    def submit(caller, prompt):
        return caller.post("/jobs", {"prompt": prompt, "model": "absent"}, headers={"Idempotency-Key": "same"})

    callers = [(ann, "One"), (bob, "One"), (operator, "Two")]
    first, again = ([submit(*each).json()["id"] for each in callers] for _ in range(2))
    assert first == again and len(set(first)) == 3
    assert first[1] in submit(bob, "Two").json()["error"]["message"]


def test_a_batch_with_its_jobs_and_files_is_its_owners(operator, ann, bob):
    client = openai_client(ann)
    batch = ended(client, start_batch(client, numbered_requests(2, max_tokens=1) + b"not JSON\n"))
    files = [batch.input_file_id, batch.output_file_id, batch.error_file_id]
    assert [len(read_lines(client, id)) for id in files[1:]] == [2, 1]
    assert sorted(ids(ann, "/v1/files")) == sorted(ids(operator, "/v1/files", user=ann.name)) == sorted(files)
    assert ids(ann, "/v1/batches") == ids(operator, "/v1/batches", user=ann.name) == [batch.id]
    assert [job["user"] for job in ann.get("/jobs", params={"batch": batch.id}).json()["data"]] == [ann.name] * 2
    assert operator.get(f"/v1/batches/{batch.id}").json()["user"] == ann.name
    assert operator.get(f"/v1/files/{batch.output_file_id}").json()["user"] == ann.name

    for id in files:
        assert code(bob.get(f"/v1/files/{id}/content")) == code(create_batch(bob, id)) == (404, "file_not_found")
    assert ids(bob, "/v1/files", after=files[0], order="asc") == ids(bob, "/v1/batches", after="batch_z") == []
    assert ids(bob, "/jobs", batch=batch.id) == []
    assert bob.get("/jobs/counts", params={"batch": batch.id}).json() == {}


def test_only_its_owner_continues_a_response_or_refers_to_its_items(operator, ann, bob):
    made = start_response(ann, background=False, temperature=0).json()
    id, item = made["id"], made["output"][0]["id"]
    uses = [{"previous_response_id": id}, {"input": [{"type": "item_reference", "id": item}]}]
    assert all(start_response(caller, **use).ok for use in uses for caller in (ann, operator))

    def refusals():
        answers = [*(start_response(bob, **use) for use in uses), bob.get(f"/v1/responses/{id}?stream=true")]
        return [(answer.status_code, answer.text) for answer in answers]

    while_there = refusals()
    assert ann.request("DELETE", f"/v1/responses/{id}").ok
    assert refusals() == while_there
    assert [status for status, _ in while_there] == [400, 404, 404]


@pytest.mark.parametrize("size", [10, INLINE_BYTES], ids=["in its row", "as a blob"])
def test_a_responses_job_shows_its_chat_without_the_stored_copy(operator, ann, size):
    text = ',"metadata":{' + "é" * size
    id = start_response(ann, model="absent", input=text, metadata={"a": "b"}).json()["id"]
    cancelled = ann.post(f"/jobs/{id}/cancel").json()
    end = json.loads(ann.get(f"/jobs/{id}/events").content.removeprefix(b"event: end\ndata: "))
    for job in (cancelled, end, operator.job(id)):
        assert job["request"]["messages"] == [{"role": "user", "content": text}]
        assert "metadata" not in job["request"]
    assert ann.job(ann.submit(prompt="Hi", metadata={"a": "b"}))["request"]["metadata"] == {"a": "b"}


def test_a_user_is_not_told_about_workers(operator, ann):
    id = ann.submit(prompt="Hi", model="absent")
    assert ann.job(id)["waiting_for"] == "a pipeline that serves absent"
    assert operator.job(id)["waiting_for"] == "a worker that serves absent"


def test_revoking_ends_waits_and_streams_and_leaves_queued_work(operator, ann, bob):
    waited, streamed, his = (each.submit(prompt="Hi", model="absent") for each in (ann, ann, bob))
    batch = create_batch(ann, upload(ann, numbered_requests(30, n=16, max_tokens=400, ignore_eos=True))).json()["id"]
    long = {"prompt": "Hi", "max_tokens": 500, "n": 128, "ignore_eos": True}
    with ThreadPoolExecutor() as pool, bob.get(f"/jobs/{his}/events", stream=True) as others:
        wait = pool.submit(ann.get, f"/jobs/{waited}?wait=600")
        call = pool.submit(ann.post, "/v1/completions", long)
        stream = ann.get(f"/jobs/{streamed}/events", stream=True)
        called = wait_for(lambda: [job for job in ids(ann, "/jobs", search="Hi") if job not in (waited, streamed)])[0]
        operator.request("DELETE", f"/keys/{ann.name}")

        assert code(wait.result()) == code(call.result()) == (401, "invalid_api_key")
        assert "has been revoked" in call.result().text
        with pytest.raises(requests.exceptions.ChunkedEncodingError):
            stream.content  # noqa: B018
        bob.post(f"/jobs/{his}/cancel")
        assert "event: end" in others.text
    assert operator.job(called, wait=60)["status"] == "cancelled"
    assert [operator.job(id)["status"] for id in (waited, streamed)] == ["submitted"] * 2

    assert run(operator, "cancel", "--user", ann.name).out == f"Cancelled 1 batch and 2 jobs of {ann.name}.\n"
    client = openai_client(operator)
    assert ended(client, client.batches.retrieve(batch)).status == "cancelled"


def test_the_commands_work_with_a_users_key(operator, ann, bob, tmp_path, tiny_model):
    his = bob.submit(prompt="His own", model="absent")
    (tmp_path / "in.txt").write_text("One\nTwo\n")
    from_file = ["submit", "--file", tmp_path / "in.txt", "--output", tmp_path / "out.jsonl", "--max-tokens", 1]
    assert "2 of 2 rows are answered" in run(ann, *from_file).err
    assert "2 of 2 rows were answered before" in run(ann, *from_file).err
    assert run(ann, "submit", "Three", "--max-tokens", 1).code == 0
    with mock.patch("sys.stdin", io.TextIOWrapper(io.BytesIO(b"Four"))), mock.patch("signal.signal"):
        assert run(ann, "chat", "--max-tokens", 1).code == 0

    shown = run(ann, "status").out
    assert all(part in shown for part in (f"User {ann.name}", "tiny", "Your jobs: 4 finished", "Three"))
    assert "His own" not in shown and "There is no job" in run(ann, "cancel", his).err
    assert "Only an operator's key" in run(ann, "cancel", "--user", bob.name).err
    assert bob.name in run(operator, "status").out and bob.name in run(operator, "status", his).out
    assert run(bob, "cancel", his).out == f"{his} is cancelled.\n"
    assert "needs an operator's key" in run(ann, "stop").err
    planned = run(ann, "plan", tiny_model, "--device", "cpu")
    assert planned.code == 0 and "Only an operator's key shows the workers" in planned.err


def test_the_python_client_works_with_a_users_key(operator, ann):
    client = Client(ann.url, api_key=ann.key)
    frame = client.predict({"in": ["One", "Two"]}, input_column="in", output_column="out", max_tokens=1)
    assert [type(answer) for answer in frame["out"]] == [str, str]
    assert list(client.stream(client.submit("Three", max_tokens=2)))
    flow = Flow(inputs="x", steps={"a": Step("{x}", model="tiny", max_tokens=1)})
    assert [row.error for row in client.run(flow, ["Four"], name="nightly")] == [None]
    own = list(client.list())
    assert {job.user for job in own} == {ann.name}
    assert list(Client(ann.url, api_key=operator.key).list(user=ann.name)) == own


def test_keys_and_their_revocation_outlast_a_restart(tmp_path):
    with guarded_cluster(tmp_path) as cluster:
        ann, bob = add_user(cluster.start_coordinator(), "ann"), add_user(cluster, "bob")
        id = ann.submit(prompt="Hi")
        cluster.request("DELETE", "/keys/bob")
        cluster.coordinator.kill()
        cluster.start_coordinator()
        assert (ids(ann, "/jobs"), bob.get("/jobs").status_code) == ([id], 401)


def test_the_prefix_cache_serves_a_users_own_repeat_and_nobody_else(operator, ann, bob):
    def num_cached(caller):
        reply = caller.post("/v1/completions", {"prompt": list(range(100, 140)), "max_tokens": 1}).json()
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [num_cached(caller) for caller in (ann, bob, operator, ann, bob)] == [0, 0, 0, 32, 32]


def test_a_small_batch_ends_while_another_users_large_one_goes_on(ann, bob):
    first, second = openai_client(ann), openai_client(bob)
    large = start_batch(first, numbered_requests(100, n=16, max_tokens=480, ignore_eos=True))
    wait_for(lambda: ids(ann, "/jobs", status="running"), "the large batch to run")
    assert ended(second, start_batch(second, numbered_requests(3, max_tokens=1))).request_counts.completed == 3
    assert first.batches.cancel(large.id).request_counts.completed < 25
    ended(first, large)
