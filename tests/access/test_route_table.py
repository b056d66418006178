"""Every route of the app, put to every kind of key."""

from dataclasses import dataclass

import pytest
import requests

from tests.support.invites import make_invite
from tests.support.users import (
    OPERATOR_KEY,
    WORKERS_TOKEN,
    add_user,
    bearer,
    create_batch,
    guarded_cluster,
    start_response,
    upload,
)
from towline.coordinator.access import Access
from towline.coordinator.api.app import create_app

ADMITTED = "admitted"
KINDS = ("none", "wrong", "revoked user", "user", "another user", "operator", "stored operator", "join token", "invite")
KINDS += ("expired invite", "revoked invite")
OPERATORS = dict.fromkeys(["operator", "stored operator"], ADMITTED)

# What each kind of key gets on each class of route. One that is not named gets a 401.
PUBLIC = dict.fromkeys(KINDS, ADMITTED)
ANY_USER = OPERATORS | {"user": ADMITTED, "another user": ADMITTED}
OWNER = OPERATORS | {"user": ADMITTED, "another user": 404}
OPERATOR = OPERATORS | {"user": 403, "another user": 403}
WORKER = {"join token": ADMITTED, "invite": ADMITTED}


def job(user):
    id = user.submit(prompt="Hi")
    user.post(f"/jobs/{id}/cancel")  # so that its events end
    return id


def batch(user):
    return create_batch(user, upload(user)).json()["id"]


def response(user):
    return start_response(user).json()["id"]


@dataclass(frozen=True)
class Row:
    answers: dict
    status: int  # for a caller who is admitted, and sends no body
    make: object = None  # makes the user's item that the path names


TABLE = {
    "GET /": Row(PUBLIC, 200),
    "GET /page/main.js": Row(PUBLIC, 200),  # stands for all the page's files
    "GET /health": Row(PUBLIC, 200),
    "GET /openapi.json": Row(ANY_USER, 200),
    "GET /me": Row(ANY_USER, 200),
    "GET /v1/models": Row(ANY_USER, 200),
    "GET /v1/models/{id:path}": Row(ANY_USER, 404),
    "GET /tokenizer_info": Row(ANY_USER, 404),
    "POST /tokenize": Row(ANY_USER, 400),
    "POST /detokenize": Row(ANY_USER, 400),
    "POST /v1/completions": Row(ANY_USER, 400),
    "POST /v1/chat/completions": Row(ANY_USER, 400),
    "POST /v1/messages": Row(ANY_USER, 400),
    "POST /v1/messages/count_tokens": Row(ANY_USER, 400),
    "POST /v1/responses": Row(ANY_USER, 400),
    "POST /v1/responses/compact": Row(ANY_USER, 404),
    "POST /v1/responses/input_tokens": Row(ANY_USER, 404),
    "GET /v1/responses/{id}": Row(OWNER, 200, response),
    "DELETE /v1/responses/{id}": Row(OWNER, 200, response),
    "POST /v1/responses/{id}/cancel": Row(OWNER, 200, response),
    "GET /v1/responses/{id}/input_items": Row(OWNER, 200, response),
    "POST /jobs": Row(ANY_USER, 400),
    "GET /jobs": Row(ANY_USER, 200),
    "GET /jobs/counts": Row(ANY_USER, 200),
    "GET /jobs/{id}": Row(OWNER, 200, job),
    "POST /jobs/{id}/cancel": Row(OWNER, 200, job),
    "GET /jobs/{id}/events": Row(OWNER, 200, job),
    "POST /v1/files": Row(ANY_USER, 400),
    "GET /v1/files": Row(ANY_USER, 200),
    "GET /v1/files/{id}": Row(OWNER, 200, upload),
    "GET /v1/files/{id}/content": Row(OWNER, 200, upload),
    "DELETE /v1/files/{id}": Row(OWNER, 200, upload),
    "POST /v1/batches": Row(ANY_USER, 400),
    "GET /v1/batches": Row(ANY_USER, 200),
    "GET /v1/batches/{id}": Row(OWNER, 200, batch),
    "GET /v1/batches/{id}/errors": Row(OWNER, 200, batch),
    "POST /v1/batches/{id}/cancel": Row(OWNER, 200, batch),
    "GET /cluster": Row(OPERATOR, 200),
    "GET /cluster/history": Row(OPERATOR, 200),
    "POST /cluster/drain": Row(OPERATOR, 400),
    "POST /cluster/stop": Row(OPERATOR, 200),
    "POST /cluster/models": Row(OPERATOR, 400),
    "GET /cluster/models": Row(OPERATOR, 200),
    "DELETE /cluster/models/{name:path}": Row(OPERATOR, 404),
    "GET /metrics": Row(OPERATOR, 200),
    "POST /keys": Row(OPERATOR, 400),
    "GET /keys": Row(OPERATOR, 200),
    "DELETE /keys/{name}": Row(OPERATOR, 404),
    "POST /invites": Row(OPERATOR, 400),
    "GET /invites": Row(OPERATOR, 200),
    "DELETE /invites/{id}": Row(OPERATOR, 404),
    "GET /workers/protocol": Row(WORKER, 200),
    "POST /workers/join": Row(WORKER, 400),
    "POST /workers/part": Row(WORKER, 400),
    "POST /workers/relay": Row(WORKER, 400),
    "POST /workers/metadata": Row(WORKER, 400),
    "POST /workers/poll": Row(WORKER, 400),
    "POST /workers/report": Row(WORKER, 400),
    "POST /workers/results": Row(WORKER, 400),
    "POST /workers/leave": Row(WORKER, 400),
}


def routes_of(router):
    for route in router.routes:
        if hasattr(route, "original_router"):  # newer releases of FastAPI keep included routers whole
            yield from routes_of(route.original_router)
        else:
            path = "/page/main.js" if route.path.startswith("/page/") else route.path
            yield from (f"{method} {path}" for method in route.methods - {"HEAD"})


def test_every_route_has_a_row():
    assert set(routes_of(create_app(None, Access([], [], False), None, None))) == set(TABLE)


@pytest.fixture(scope="module")
def callers(tmp_path_factory):
    """The user, and a session for each kind of key."""
    with guarded_cluster(tmp_path_factory.mktemp("table")) as cluster:
        cluster.start_coordinator()
        user, revoked = add_user(cluster, "ann"), add_user(cluster, "gone")
        assert revoked.get("/me").ok and cluster.request("DELETE", "/keys/gone").ok
        withdrawn = make_invite(cluster)
        assert cluster.request("DELETE", f"/invites/{withdrawn.id}").ok
        secrets = {
            "wrong": "tl-wrong",
            "revoked user": revoked.key,
            "user": user.key,
            "another user": add_user(cluster, "bob").key,
            "operator": OPERATOR_KEY,
            "stored operator": add_user(cluster, "olga", role="operator").key,
            "join token": WORKERS_TOKEN,
            "invite": make_invite(cluster).bearer(),
            "expired invite": make_invite(cluster, expires_in=1e-6).bearer(),
            "revoked invite": withdrawn.bearer(),
        }
        sessions = {kind: requests.Session() for kind in KINDS}
        for kind, session in sessions.items():
            session.trust_env = False
            session.headers.update(bearer(secrets[kind]) if kind != "none" else {})
        yield user, sessions
        for session in sessions.values():
            session.close()
        said = "\n".join(cluster.coordinator.lines)
        assert [kind for kind, secret in secrets.items() if secret in said] == []
        assert "Traceback" not in said


@pytest.mark.parametrize("route", TABLE)
def test_each_kind_of_key_gets_its_answer(callers, route):
    (user, sessions), row = callers, TABLE[route]
    method, template = route.split()
    before, brace, rest = template.partition("{")

    def call(kind, id):
        path = before + (id + rest.partition("}")[2] if brace else "")
        return sessions[kind].request(method, user.url + path, timeout=60)

    id = row.make(user) if row.make else "absent"
    for kind in KINDS:
        expected, answer = row.answers.get(kind, 401), call(kind, id)
        assert answer.status_code == (row.status if expected == ADMITTED else expected), (kind, answer.text)
        if expected == 403:
            assert answer.json()["error"]["code"] == "operator_only"
        elif expected == 404:
            absent = id[:-4] + "zzzz"
            assert answer.text == call(kind, absent).text.replace(absent, id)
        elif expected == ADMITTED and row.make and method == "DELETE":
            id = row.make(user)


def test_a_route_that_does_not_exist_is_not_called_an_operators(callers):
    user, _ = callers
    assert user.post("/v1/embeddings").status_code == 404
    assert user.request("PUT", "/jobs").status_code == 405
