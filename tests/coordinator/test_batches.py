import io
import json

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.batches import (
    batch_when,
    ended,
    numbered_requests,
    openai_client,
    read_lines,
    request_line,
    start_batch,
)
from tests.support.cluster import Cluster, wait_for
from tests.support.replies import counts as usage_counts
from towline.coordinator.batches.jsonl import MAX_LINE_BYTES, Cursor, read_slice

CHAT = "/v1/chat/completions"


@pytest.fixture
def client(served):
    with openai_client(served) as client:
        yield client
    wait_for(lambda: not (jobs := served.view()["jobs"])["submitted"] + jobs["running"], "the cluster to be idle")


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """A coordinator that has never seen a worker."""
    with Cluster(tmp_path_factory.mktemp("batches")) as cluster:
        yield cluster.start_coordinator()


def run(client, content, *arguments, **options):
    batch = ended(client, start_batch(client, content, *arguments, **options))
    return batch, read_lines(client, batch.output_file_id), read_lines(client, batch.error_file_id)


def counts(batch):
    return batch.request_counts.total, batch.request_counts.completed, batch.request_counts.failed


def ids(lines):
    return [line["custom_id"] for line in lines]


def answer(reply):
    """A reply without what differs between any two, and the rounding that batch mates cause."""
    choices = [{key: value for key, value in choice.items() if key != "logprobs"} for choice in reply["choices"]]
    return reply["object"], reply["model"], usage_counts(reply["usage"]), choices


def crash(cluster):
    cluster.coordinator.kill()
    cluster.start_coordinator()


@pytest.mark.parametrize("endpoint", ["/v1/completions", CHAT])
def test_results_equal_the_direct_routes_in_the_files_order(served, client, endpoint):
    def body(n):
        text = f"Say {n}"
        asked = {"messages": [{"role": "user", "content": text}]} if endpoint == CHAT else {"prompt": text}
        return asked | {"model": "tiny", "max_tokens": 12 - n, "seed": n, "n": 1 + n % 2}

    content = b"\n".join(request_line(f"r{n}", endpoint, **body(n)) for n in range(12))
    batch, results, _ = run(client, content, endpoint, metadata={"study": "ü"})
    assert (batch.status, counts(batch), batch.error_file_id) == ("completed", (12, 12, 0), None)
    assert batch.metadata == {"study": "ü"}
    assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
    assert batch.expires_at == batch.created_at + 86400
    assert ids(results) == [f"r{n}" for n in range(12)]
    assert {(line["error"], line["response"]["status_code"]) for line in results} == {(None, 200)}
    replies = [line["response"]["body"] for line in results]
    assert list(map(answer, replies)) == [answer(served.post(endpoint, body(n)).json()) for n in range(12)]
    assert batch.usage.total_tokens == sum(reply["usage"]["total_tokens"] for reply in replies)
    assert served.job(results[0]["response"]["request_id"])["batch"] == batch.id


def test_a_bad_request_fails_alone_with_its_id_line_and_cause(client):
    def changed(**fields):
        return json.dumps(json.loads(request_line("unused", prompt="a")) | fields).encode()

    bad = [
        (b'{"custom_id": "cut', None, "not valid JSON"),
        (b"[1, 2]", None, "not a JSON object"),
        (b"[" * 100_000, None, "nest"),
        (b'{"custom_id": "\\ud800"}', None, "not valid JSON"),
        ('{"custom_id": "é"}'.encode("cp1252"), None, "not UTF-8"),
        (b"x" * (MAX_LINE_BYTES + 2**20 + 5), None, "longer than 4 MB"),
        (changed(custom_id=None), None, "`custom_id` is required"),
        (changed(custom_id=7), None, "`custom_id` should be a valid string"),
        (changed(custom_id="i" * 513), None, "512"),
        (request_line("first", prompt="again"), "first", "already used on line 1"),
        (changed(custom_id="url", url=CHAT), "url", "must be the batch's endpoint"),
        (changed(custom_id="method", method="GET"), "method", "`method` should be 'POST'"),
        (changed(custom_id="body", body="text"), "body", "`body`"),
        (changed(custom_id="outside", max_tokens=1), "outside", "`max_tokens` is not supported"),
        (request_line("model", prompt="a", model="absent"), "model", "'absent'"),
        (request_line("field", prompt="a", temperature=9), "field", "`temperature`"),
        (request_line("stream", prompt="a", stream=True), "stream", "cannot be streamed"),
        (request_line("long", prompt=[5] * 600), "long", "maximum context length"),
        (request_line("nul\0", prompt=[10**6]), "nul\0", "token id"),
    ]
    lines = [request_line("first", prompt="a"), b"", *(line for line, _, _ in bad), request_line("last", prompt="a")]
    batch, results, errors = run(client, b"\n".join(lines))
    assert (batch.status, counts(batch), ids(results)) == ("completed", (len(bad) + 2, 2, len(bad)), ["first", "last"])
    for number, (error, (_, custom_id, cause)) in enumerate(zip(errors, bad, strict=True), start=3):
        assert (error["custom_id"], error["error"]["line"]) == (custom_id, number)
        assert cause in error["error"]["message"]
        assert error["response"]["status_code"] == (404 if custom_id == "model" else 400)
        assert error["response"]["body"]["error"]["message"] == error["error"]["message"]


def test_requests_with_many_choices_all_run(client):
    line = {"prompt": [[5]] * 32, "n": 128, "max_tokens": 0, "echo": True}
    _, results, _ = run(client, request_line("wide", **line) + b"\n" + request_line("next", prompt="a", max_tokens=1))
    assert [len(result["response"]["body"]["choices"]) for result in results] == [4096, 1]


@pytest.mark.parametrize(
    "saved",
    [
        lambda lines: b"\xef\xbb\xbf" + b"\r\n".join(lines) + b"\r\n",
        lambda lines: b"\r".join(lines),
        lambda lines: b"\n \t\n" + b"  \n\n".join(lines) + b"\n\n\n",
        lambda lines: b"".join(b"\xef\xbb\xbf" + line + b"\n" for line in lines),
    ],
    ids=["bom and crlf", "cr and no final newline", "blank lines", "joined files"],
)
def test_a_file_reads_the_same_however_it_was_saved(client, saved):
    texts = ["plain", "a\u2028b\u2029c", "next\x85line à\xa0", "\ufeffmark"]
    _, results, errors = run(
        client, saved([request_line(text, prompt=text, max_tokens=0, echo=True) for text in texts])
    )
    assert (ids(results), errors) == (texts, [])
    assert [result["response"]["body"]["choices"][0]["text"] for result in results] == texts


@given(st.lists(st.sampled_from([b"a", b"\r", b"\n", b" ", b"\x85", b"\xff"])).map(b"".join), st.integers(1, 4))
def test_slices_of_any_size_give_the_same_lines_and_numbers(content, limit):
    found, at, last = [], Cursor(), False
    while not last:
        read = read_slice(io.BytesIO(content[at.offset :]), at, limit)
        found += [(line.end.line, line.data) for line in read.lines]
        at, last = read.end, read.last
    assert found == [(number, line) for number, line in enumerate(content.splitlines(True), 1) if line.strip()]


def test_a_cancelled_batch_keeps_what_finished_and_reports_the_rest(client):
    batch = start_batch(client, numbered_requests(2000, max_tokens=20, ignore_eos=True))
    seen = batch_when(client, batch, lambda now: now.request_counts.completed).request_counts.completed
    assert client.batches.cancel(batch.id).status == "cancelling"
    batch = ended(client, batch)
    results, errors = read_lines(client, batch.output_file_id), read_lines(client, batch.error_file_id)
    assert (batch.status, counts(batch)) == ("cancelled", (2000, len(results), len(errors)))
    assert batch.cancelling_at <= batch.cancelled_at
    assert len(results) >= seen
    assert sorted(ids(results + errors)) == sorted(f"r{n}" for n in range(2000))
    assert {(error["error"]["code"], error["response"]) for error in errors} == {("batch_cancelled", None)}
    assert client.batches.cancel(batch.id) == batch


def test_a_job_cancelled_by_itself_fails_only_its_request(served, client):
    content = request_line("slow", prompt=[[5]] * 64, max_tokens=500, ignore_eos=True)
    with served.workers[0].frozen():
        batch = start_batch(client, content + b"\n" + request_line("quick", prompt="a", max_tokens=1))
        jobs = wait_for(lambda: [job for job in served.get("/jobs").json()["data"] if job["batch"] == batch.id])
        served.post(f"/jobs/{jobs[-1]['id']}/cancel")
    batch = ended(client, batch)
    (error,) = read_lines(client, batch.error_file_id)
    assert (batch.status, counts(batch)) == ("completed", (2, 1, 1))
    assert (error["custom_id"], error["error"]["code"]) == ("slow", "cancelled")


def test_interactive_requests_overtake_a_batch(served, client):
    with served.workers[0].frozen():
        batch = start_batch(client, numbered_requests(1000, max_tokens=30, ignore_eos=True))
        wait_for(lambda: served.view()["jobs"]["submitted"] > 900, "the batch to fill the queue")
    assert served.complete(prompt="Me first", max_tokens=4)["usage"]["completion_tokens"]
    assert served.view()["jobs"]["submitted"] > 500
    client.batches.cancel(batch.id)


def test_a_batch_advances_under_interactive_load(served, client):
    with served.workers[0].frozen():
        jobs = [served.submit(prompt=[[5]] * 8, max_tokens=30, ignore_eos=True) for _ in range(100)]
    batch, _, _ = run(client, numbered_requests(6, max_tokens=2))
    last = served.job(jobs[-1])["status"]
    for id in reversed(jobs):
        served.post(f"/jobs/{id}/cancel")
    assert (counts(batch), last) == ((6, 6, 0), "submitted")


def test_every_request_runs_once_through_crashes_and_the_loss_of_its_file(cluster, tiny_model):
    client = openai_client(cluster.start_coordinator())
    batch = start_batch(client, numbered_requests(1500, max_tokens=1) + request_line("r0", prompt="again"))
    client.files.delete(batch.input_file_id)
    cluster.start_worker(tiny_model, 1, "--served-name", "tiny")
    crash(cluster)
    before = batch_when(client, batch, lambda now: now.request_counts.completed >= 100)
    crash(cluster)
    assert before.status == "in_progress"
    assert client.batches.retrieve(batch.id).request_counts.completed >= before.request_counts.completed
    batch = ended(client, batch)
    assert ids(read_lines(client, batch.output_file_id)) == [f"r{n}" for n in range(1500)]
    assert [error["error"]["code"] for error in read_lines(client, batch.error_file_id)] == ["duplicate_custom_id"]
    assert {status: count for status, count in cluster.view()["jobs"].items() if count} == {"finished": 1500}


def test_50000_requests_are_each_reported_once_through_a_crash_while_writing(alone):
    client = openai_client(alone)
    batch = start_batch(client, numbered_requests(50_000))
    assert counts(batch_when(client, batch, lambda now: now.status == "in_progress")) == (50_000, 0, 0)
    client.batches.cancel(batch.id)
    writing = batch_when(client, batch, lambda now: now.finalizing_at)
    crash(alone)
    assert (writing.status, writing.error_file_id) == ("cancelling", None)
    batch = ended(client, batch)
    assert (batch.status, counts(batch), batch.output_file_id) == ("cancelled", (50_000, 0, 50_000), None)
    assert ids(read_lines(client, batch.error_file_id)) == [f"r{n}" for n in range(50_000)]


@pytest.mark.parametrize(
    ("content", "code", "line"),
    [(b"\n" + b"{}\n" * 50_005, "too_many_requests", 50_002), (b"", "empty_file", None)],
    ids=["too many", "none"],
)
def test_a_file_with_too_many_requests_or_none_fails_whole(alone, content, code, line):
    batch, results, errors = run(openai_client(alone), content)
    assert (batch.status, counts(batch), results, errors) == ("failed", (0, 0, 0), [], [])
    assert batch.failed_at >= batch.created_at
    assert [(error.code, error.line) for error in batch.errors.data] == [(code, line)]


def test_a_batch_expires_at_the_end_of_its_window(alone):
    client = openai_client(alone)
    expiry = {"anchor": "created_at", "seconds": 7200}
    batch, _, errors = run(client, numbered_requests(3), completion_window="1s", output_expires_after=expiry)
    assert (batch.status, counts(batch)) == ("expired", (3, 0, 3))
    assert batch.expired_at >= batch.expires_at == batch.created_at + 1
    assert {error["error"]["code"] for error in errors} == {"batch_expired"}
    file = client.files.retrieve(batch.error_file_id)
    assert (file.purpose, file.expires_at) == ("batch_output", file.created_at + 7200)
    with pytest.raises(openai.BadRequestError, match="results, not requests"):
        client.batches.create(input_file_id=file.id, endpoint=CHAT, completion_window="24h")


def test_batches_are_listed_newest_first_in_pages(alone):
    client = openai_client(alone)
    made = [start_batch(client, b"").id for _ in range(5)]
    assert [batch.id for batch in client.batches.list(limit=2)][:5] == made[::-1]


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"endpoint": "/v1/embeddings"}, "endpoint"),
        ({"completion_window": "soon"}, "completion_window"),
        ({"completion_window": "31d"}, "completion_window"),
        ({"metadata": {str(n): "" for n in range(17)}}, "metadata"),
        ({"metadata": {"key": "v" * 513}}, "metadata.key"),
        ({"output_expires_after": {"anchor": "created_at", "seconds": 1}}, "output_expires_after.seconds"),
    ],
)
def test_a_bad_batch_is_refused_by_field(alone, options, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        start_batch(openai_client(alone), b"{}", **options)
    assert refusal.value.param == param


def test_unknown_batches_and_files_are_not_found(alone):
    client = openai_client(alone)
    for call in (client.batches.retrieve, client.batches.cancel):
        with pytest.raises(openai.NotFoundError, match="batch_absent"):
            call("batch_absent")
    with pytest.raises(openai.NotFoundError, match="file-absent"):
        client.batches.create(input_file_id="file-absent", endpoint=CHAT, completion_window="24h")
