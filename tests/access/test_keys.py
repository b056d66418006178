import http.client
import json

import openai
import psutil
import pytest
import requests

from tests.support.cluster import Cluster, running, wait_for
from tests.support.command import towline
from towline.client import Client, Refused, TowlineError
from towline.comm.secrets import API_KEY, JOIN_TOKEN, read_secrets

ALICE, BOB, TOKEN, WRONG = "alice-3f9a1c", "bob-77e0d2", "join-b41c55", "wrong-0d19ae"


def bearer(secret):
    return {"Authorization": f"Bearer {secret}"}


@pytest.fixture(scope="module")
def locked(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("locked")
    (folder / "keys").write_text(f"{ALICE}\n{BOB}\n")
    with Cluster(folder / "state", env={JOIN_TOKEN: TOKEN}, headers=bearer(ALICE)) as cluster:
        cluster.start_coordinator("--api-key-file", folder / "keys")
        cluster.start_pipeline(tiny_model, 1, "--served-name", "tiny", "--auto-batch-size", 1)
        yield cluster
        said = "\n".join(line for each in [cluster.coordinator, *cluster.workers] for line in each.lines)
        assert not [secret for secret in (ALICE, BOB, TOKEN, WRONG) if secret in said]


def test_every_route_but_health_needs_an_api_key(locked):
    paths = locked.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path in paths for method in paths[path] if path != "/health"]
    assert len(routes) > 20
    for method, path in [*routes, ("get", "/openapi.json"), ("get", "/absent"), ("get", "/health/")]:
        for headers in ({}, bearer(WRONG), bearer(TOKEN), {"x-api-key": WRONG}):
            response = requests.request(method, locked.url + path, headers=headers, timeout=60)
            key, cause = ("type", "authentication_error") if "/v1/messages" in path else ("code", "invalid_api_key")
            assert (response.status_code, response.json()["error"][key]) == (401, cause), path
            assert response.headers["WWW-Authenticate"] == "Bearer"
            assert WRONG not in response.text and TOKEN not in response.text
    assert requests.get(f"{locked.url}/health", timeout=60).ok


@pytest.mark.parametrize("header", ["Bearer", f"Bearer {ALICE[:-1]}", f"Bearer {ALICE},{BOB}", ALICE, "Bearer \xe9"])
def test_nothing_but_a_whole_key_will_do(locked, header):
    assert locked.get("/jobs", headers={"Authorization": header}).status_code == 401


@pytest.mark.parametrize("token", ["", WRONG])
def test_a_key_may_come_as_x_api_key(locked, token):
    assert locked.get("/v1/models", headers=bearer(token) | {"x-api-key": BOB}).ok
    assert locked.get("/v1/models", headers=bearer(token) | {"x-api-key": TOKEN}).status_code == 401


@pytest.mark.parametrize("route", ["join", "metadata", "poll", "report", "results", "leave"])
def test_an_api_key_is_no_join_token(locked, route):
    refusal = locked.post(f"/workers/{route}")
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (401, "invalid_join_token")
    assert locked.post(f"/workers/{route}", headers=bearer(TOKEN)).status_code == 400


def test_the_openai_package_works_with_each_key_and_knows_a_wrong_one(locked):
    def complete(key):
        with openai.OpenAI(base_url=f"{locked.url}/v1", api_key=key) as client:
            return client.completions.create(model="tiny", prompt="Hi", max_tokens=3, temperature=0).choices[0].text

    assert complete(ALICE) == complete(BOB)
    with pytest.raises(openai.AuthenticationError, match="The API key is wrong"):
        complete(WRONG)


def test_the_client_and_the_commands_take_a_key_by_argument_variable_or_file(locked, tmp_path, monkeypatch):
    client = Client(locked.url, api_key=BOB)
    assert list(client.stream(client.submit("Hi", max_tokens=2, ignore_eos=True)))[-1].finish_reason == "length"
    with pytest.raises(Refused, match="needs its API key") as refusal:
        list(Client(locked.url).map(["Hi"]))
    assert refusal.value.status == 401
    monkeypatch.setenv(API_KEY, WRONG)
    (tmp_path / "key").write_text(BOB)
    for command in (["status"], ["submit", "Hi"], ["cancel", next(client.list()).id]):
        refused = towline(locked, *command)
        assert (refused.code, "The API key is wrong" in refused.err, WRONG in refused.err) == (1, True, False)
        assert towline(locked, *command, "--api-key-file", tmp_path / "key").code == 0
    monkeypatch.setenv(API_KEY, ALICE)
    assert next(Client(locked.url).list())


def test_a_worker_with_a_wrong_token_exits_and_says_so(locked, tiny_model):
    worker = locked.start_worker(tiny_model, 1, env={JOIN_TOKEN: ALICE})
    assert worker.exit_code() == 1
    assert worker.says("The join token is wrong")
    assert len(locked.view()["workers"]) == 1


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_cancels_with_keys_on(locked, stream):
    body = {"prompt": f"Hang up {stream}", "max_tokens": 480, "n": 128, "ignore_eos": True, "stream": stream}
    caller = http.client.HTTPConnection("127.0.0.1", locked.port)
    caller.request("POST", "/v1/completions", json.dumps(body), bearer(BOB))
    (job,) = wait_for(lambda: locked.get("/jobs", params={"status": "running"}).json()["data"], "the job to run")
    caller.close()
    assert locked.job(job["id"], wait=100)["status"] == "cancelled"
    # The batch holds one sequence, so this one runs only once the stages have let go of the others.
    assert locked.complete(prompt="Next", max_tokens=1)["choices"]


def test_a_coordinator_whose_join_token_is_also_an_api_key_does_not_start(cluster):
    env = {API_KEY: f"{ALICE},{TOKEN}", JOIN_TOKEN: TOKEN}
    coordinator = cluster.start_command("coordinator", "--port", 0, "--state", cluster.state, env=env)
    assert coordinator.exit_code() == 1
    said = coordinator.says("The join token is also an API key")
    assert ALICE not in said and TOKEN not in said


def test_one_secret_guards_its_own_routes_and_the_open_ones_are_warned_of(cluster):
    cluster.start_coordinator("--host", "0.0.0.0", "--insecure", env={JOIN_TOKEN: TOKEN})
    assert cluster.coordinator.says("There is no API key: anyone who can reach the port")
    assert cluster.get("/jobs", headers={"Host": "node1.example"}).ok
    assert cluster.get("/jobs", headers={"Origin": "https://other.example"}).status_code == 403
    assert cluster.post("/workers/poll").status_code == 401


def test_serve_takes_keys_and_tls_and_shows_no_secret(cluster, tiny_model, certificates, tmp_path):
    (tmp_path / "keys").write_text(f"{ALICE}\n{BOB}\n")
    flags = ["--port", cluster.port, "--state", cluster.state, "--device", "cpu", "--threads", 1]
    flags += ["--tls-cert", certificates.cert, "--tls-key", certificates.key]
    flags += ["--encrypt", "--max-memory", "1GB", "--speculation", "off", "--silence-timeout", 60]
    serve = cluster.start_command("serve", tiny_model, *flags, env={f"{API_KEY}_FILE": str(tmp_path / "keys")})
    assert serve.says(f"Towline is ready at https://127.0.0.1:{cluster.port},")
    client = Client(f"localhost:{cluster.port}", api_key=BOB, ca_file=certificates.ca)
    assert list(client.stream(client.submit("Hi", max_tokens=2, ignore_eos=True)))[-1].finish_reason == "length"
    stranger = requests.post(f"https://localhost:{cluster.port}/workers/poll", verify=str(certificates.ca), timeout=60)
    assert stranger.status_code == 401

    children = psutil.Process(serve.process.pid).children(recursive=True)
    assert len(children) == 2
    (worker,) = [child for child in children if "worker" in child.cmdline()]
    assert {"--encrypt", "--max-memory=1GB", "--speculation=off"} <= set(worker.cmdline())
    token = worker.environ()[JOIN_TOKEN]
    assert len(token) == 64
    assert not any(ALICE in value or value.endswith("keys") for value in worker.environ().values())
    shown = " ".join(serve.lines + [word for child in children for word in child.cmdline()])
    assert not [secret for secret in (ALICE, BOB, token) if secret in shown]
    serve.process.terminate()
    assert (serve.exit_code(), running(children)) == (0, [])
    assert not [line for line in serve.lines if "ERROR" in line]


@pytest.mark.parametrize(
    "content", ["a#1\nb", "\ufeffa#1\r\nb\r\n\r\n", "# ours\n  a#1  # Alice, who is new\n\tb\n", "a#1, b,"]
)
def test_a_file_of_keys_is_read_however_it_was_saved(tmp_path, content):
    (tmp_path / "keys").write_bytes(content.encode())
    assert read_secrets(API_KEY, tmp_path / "keys") == ["a#1", "b"]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"\n# none yet\n", "holds no secret"),
        (b"good\nhush hush", "Line 2 of"),
        ("hush".encode("utf-16"), "is not UTF-8"),
        (None, "Cannot read"),
    ],
)
def test_a_bad_file_of_keys_is_an_error_that_quotes_none(tmp_path, content, complaint):
    if content is not None:
        (tmp_path / "keys").write_bytes(content)
    with pytest.raises(TowlineError, match=complaint) as error:
        read_secrets(API_KEY, tmp_path / "keys")
    assert "hush" not in str(error.value).replace(str(tmp_path), "")


def test_a_key_that_fits_in_no_header_is_not_quoted():
    with pytest.raises(TowlineError, match="printable ASCII") as error:
        Client(api_key="hush\n")
    assert "hush" not in str(error.value)
