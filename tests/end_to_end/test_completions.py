"""/v1/completions and /jobs, on the shared two-stage pipeline."""

import http.client
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.support.cluster import wait_for
from tests.support.models import Oracle
from tests.support.replies import texts
from tests.support.scores import worst_error

GREEDY = {"temperature": 0, "ignore_eos": True}
ENDLESS = {"prompt": "Once", "max_tokens": 500, "n": 128, "ignore_eos": True}


@pytest.fixture(scope="module")
def oracle(tiny_model):
    return Oracle(tiny_model)


def test_every_form_of_prompt_gives_the_same_choices_in_order(served, oracle):
    prompts = ["The capital of France", "Hello, world"]
    ids = [oracle.tokenizer(prompt).input_ids for prompt in prompts]
    expected = [oracle.tokenizer.decode(oracle.greedy(each, 5), skip_special_tokens=True) for each in ids]
    for form in (prompts, ids):
        assert texts(served.complete(prompt=form[0], max_tokens=5, **GREEDY)) == expected[:1]
        reply = served.complete(model="tiny", prompt=form, max_tokens=5, n=2, **GREEDY)
        assert texts(reply) == [expected[0], expected[0], expected[1], expected[1]]
        assert [(c["index"], c["finish_reason"], c["logprobs"]) for c in reply["choices"]] == [
            (index, "length", None) for index in range(4)
        ]
        length = sum(map(len, ids))
        usage = {"prompt_tokens": length, "completion_tokens": 20, "total_tokens": length + 20}
        assert reply["usage"] == usage | {"prompt_tokens_details": {"cached_tokens": 0}}  # no prompt fills a block


@pytest.mark.parametrize("length", [2, 16, 17, 300, 512])
def test_echo_without_new_tokens_scores_the_prompt(served, oracle, length):
    ids = [(7 * n * n + length) % 490 + 5 for n in range(length)]
    reply = served.complete(prompt=ids, echo=True, logprobs=5, max_tokens=0)
    logprobs = reply["choices"][0]["logprobs"]
    assert (logprobs["token_logprobs"][0], logprobs["top_logprobs"][0]) == (None, None)
    assert (len(logprobs["tokens"]), reply["usage"]["completion_tokens"]) == (length, 0)
    assert worst_error(reply["choices"], oracle, [ids]) <= 3e-4


def test_no_tokens_and_one_token_both_work(served):
    assert texts(served.complete(prompt="Hello", max_tokens=0)) == [""]
    assert texts(served.complete(prompt="Hello", max_tokens=0, echo=True)) == ["Hello"]
    assert served.complete(prompt=[9], max_tokens=0, echo=True, logprobs=0)["choices"][0]["logprobs"]["tokens"]
    assert served.complete(prompt="Hello", max_tokens=1.0)["usage"]["completion_tokens"] == 1
    assert served.complete(prompt="Hello", max_tokens=None, stop=None, **GREEDY)["usage"]["completion_tokens"] == 16


def test_eos_ends_a_choice_and_still_has_its_entry(served, oracle):
    to_eos = {"prompt": [5, 6, 7], "logit_bias": {oracle.tokenizer.eos_token_id: 100}, "max_tokens": 6}
    (choice,) = served.complete(**to_eos, echo=True, logprobs=1)["choices"]
    assert (choice["finish_reason"], len(choice["logprobs"]["tokens"])) == ("stop", 4)
    assert choice["text"] == oracle.tokenizer.decode([5, 6, 7])
    assert served.complete(**to_eos, ignore_eos=True)["usage"]["completion_tokens"] == 6
    assert served.complete(**to_eos, min_tokens=3)["usage"]["completion_tokens"] == 4
    (choice,) = served.complete(prompt=[5], logit_bias={70: 100}, stop_token_ids=[70])["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("", "stop")


def test_logprobs_are_the_models_own_whatever_the_sampling(served):
    plain = served.complete(prompt="Hello", max_tokens=1, logprobs=5, temperature=0)
    bent = served.complete(prompt="Hello", max_tokens=1, logprobs=5, temperature=0.01, top_p=0.3, presence_penalty=2)
    assert bent["choices"][0]["logprobs"] == plain["choices"][0]["logprobs"]
    (chosen_only,) = served.complete(prompt="Hello", max_tokens=1, logprobs=0)["choices"]
    assert list(chosen_only["logprobs"]["top_logprobs"][0]) == chosen_only["logprobs"]["tokens"]


def test_a_seed_fixes_the_text_and_choices_differ(served):
    body = {"prompt": "Hello", "max_tokens": 20, "ignore_eos": True, "n": 3}
    first = texts(served.complete(**body, seed=-5))
    assert first == texts(served.complete(**body, seed=-5))
    assert len({*first, *texts(served.complete(**body)), *texts(served.complete(**body))}) == 9


def test_best_of_keeps_the_likeliest_choices(served):
    body = {"prompt": "Hello", "max_tokens": 6, "ignore_eos": True, "seed": 1, "logprobs": 0}
    every = served.complete(**body, n=6)["choices"]
    every.sort(key=lambda choice: -sum(choice["logprobs"]["token_logprobs"]))
    best = served.complete(**body, n=2, best_of=6)
    assert (texts(best), best["usage"]["completion_tokens"]) == ([every[0]["text"], every[1]["text"]], 36)


def chained_schema(links):
    chain = {f"d{n}": {"type": "array", "items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(links)}
    schema = {"$ref": "#/$defs/d0", "$defs": chain | {f"d{links}": {"type": "null"}}}
    return {"type": "json_schema", "json_schema": {"schema": schema}}


def test_the_deepest_schema_that_is_accepted_can_be_followed(served):
    assert texts(served.complete(prompt="a", max_tokens=1, response_format=chained_schema(498))) == ["["]


def test_equal_prompts_differ_unless_they_are_given_a_seed(served):
    body = {"prompt": ["Hello"] * 3, "max_tokens": 20, "ignore_eos": True}
    assert [len(set(texts(served.complete(**body, seed=seed)))) for seed in (None, 1)] == [3, 1]


BAD = [
    ({"prompt": [1, 999999]}, "prompt", "999999"),
    ({"prompt": [[1], [-1]]}, "prompt", "-1"),
    ({"logit_bias": {"999999": 1}}, "logit_bias", "999999"),
    ({"logit_bias": {"the": 1}}, "logit_bias", "token ids"),
    ({"stop_token_ids": [999999]}, "stop_token_ids", "999999"),
    ({"prompt": ""}, "prompt", "empty"),
    ({"prompt": []}, "prompt", "empty"),
    ({"prompt": None}, "prompt", "required"),
    ({"prompt": ["a", 1]}, "prompt", "a list of token ids"),
    ({"prompt": [1] * 500, "max_tokens": 13}, "prompt", "512 tokens"),
    ({"prompt": "a" * 2_000_000}, "prompt", "512 tokens"),
    ({"prompt": [[1] * 500] * 2, "n": 128, "echo": True, "logprobs": 20, "max_tokens": 0}, "logprobs", "2,000,000"),
    ({"stop_token_ids": [1] * 5000}, "stop_token_ids", "4096"),
    ({"response_format": chained_schema(1500)}, "response_format.json_schema", "subschemas"),
    ({"max_tokens": 1.5}, "max_tokens", "integer"),
    ({"prompt": ["a"] * 33, "n": 128}, "prompt", "4096"),
    ({"max_tokens": -1}, "max_tokens", "greater than or equal to 0"),
    ({"max_tokens": "5"}, "max_tokens", "integer"),
    ({"max_tokens": 2, "min_tokens": 3}, "min_tokens", "above"),
    ({"logprobs": 21}, "logprobs", "20"),
    ({"temperature": -1}, "temperature", "0"),
    ({"n": 3, "best_of": 2}, "best_of", "at least"),
    ({"best_of": 2, "stream": True}, "best_of", "streamed"),
    ({"suffix": "end"}, "suffix", "not supported"),
    ({"use_beam_search": True}, "use_beam_search", "not supported"),
]


def test_bad_requests_get_a_400_that_names_the_cause_and_harm_no_other(served):
    good = {"prompt": "Hello", "max_tokens": 60, "seed": 3, "ignore_eos": True}
    expected = texts(served.complete(**good))
    with ThreadPoolExecutor(8) as pool:
        others = [pool.submit(served.complete, **good) for _ in range(8)]
        for change, param, cause in BAD:
            for route in ("/v1/completions", "/jobs"):
                response = served.post(route, {"prompt": "Hello"} | change)
                error = response.json()["error"]
                assert (response.status_code, error["param"], error["type"]) == (400, param, "invalid_request_error")
                assert cause in error["message"]
        assert [texts(other.result()) for other in others] == [expected] * 8


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"\xff", b'{"prompt": "\\ud800"}', b'{"prompt": "a", "top_p": NaN}', b"[" * 100_000],
    ids=lambda body: repr(body[:30]),
)
def test_a_body_that_is_no_json_object_gets_a_400(served, body):
    response = served.post("/v1/completions", data=body)
    assert response.status_code == 400
    assert "JSON" in response.json()["error"]["message"]


def test_a_body_beyond_the_limit_is_refused(served):
    response = served.post("/jobs", data=b" " * (33 << 20))
    assert (response.status_code, "32 MB" in response.json()["error"]["message"]) == (413, True)


def test_an_unknown_model_is_a_404_that_lists_the_known(served):
    response = served.post("/v1/completions", {"model": "other", "prompt": "a"})
    assert (response.status_code, response.json()["error"]["code"]) == (404, "model_not_found")
    assert "tiny" in response.json()["error"]["message"]


def test_a_job_keeps_its_request_result_and_times(served):
    request = {"prompt": "Tea 🍵\x00", "max_tokens": 4, "seed": 1, "ignore_eos": True}
    job = served.job(served.submit(**request), wait=60)
    assert (job["status"], job["request"], job["error"]) == ("finished", request, None)
    assert job["result"]["choices"] == served.complete(**request)["choices"]
    assert job["created_at"] <= job["started_at"] <= job["ended_at"]
    assert job["progress"]["completion_tokens"] == 4


def test_an_idempotency_key_makes_one_job(served):
    def submit(prompt):
        return served.post("/jobs", {"prompt": prompt}, headers={"Idempotency-Key": "once"})

    with ThreadPoolExecutor(4) as pool:
        (id,) = {response.json()["id"] for response in pool.map(submit, ["a"] * 4)}
    assert submit("b").status_code == 409
    served.result(id)


def test_jobs_are_listed_newest_first_a_page_at_a_time(served):
    ids = [served.submit(prompt="a", max_tokens=1) for _ in range(3)]
    for id in ids:
        served.result(id)
    page = served.get("/jobs", params={"limit": 2, "status": "finished", "model": "tiny"}).json()
    assert ([job["id"] for job in page["data"]], page["has_more"]) == (ids[:0:-1], True)
    assert served.get("/jobs", params={"after": ids[1]}).json()["data"][0]["id"] == ids[0]
    assert [served.get(path).status_code for path in ("/jobs?status=done", "/jobs/none")] == [400, 404]


def read_events(response):
    for block in response.content.decode().split("\n\n"):
        fields = dict(line.split(": ", 1) for line in block.split("\n") if ": " in line)
        if "data" in fields:
            yield fields["event"], fields.get("id"), json.loads(fields["data"])


def test_a_jobs_events_resume_after_the_last_one_read(served):
    id = served.submit(prompt="Hello", max_tokens=100, ignore_eos=True, logit_bias={70: 100})
    *earlier, (name, _, job) = read_events(served.get(f"/jobs/{id}/events"))
    text = job["result"]["choices"][0]["text"]
    assert name == "end"
    assert "".join(piece for name, _, data in earlier if name == "tokens" for piece in texts(data)) == text

    def after(last_id):
        return list(read_events(served.get(f"/jobs/{id}/events", headers={"Last-Event-ID": last_id})))[:-1]

    pieces = [(last_id, "".join(texts(data))) for name, last_id, data in earlier if name == "tokens"]
    assert pieces[0][1] + "".join(piece for _, _, data in after(pieces[0][0]) for piece in texts(data)) == text
    # An id of release 0.1.0 has no checksum, and so proves nothing.
    (reset, _, _), (_, _, whole) = after("40")
    assert (reset, "".join(texts(whole))) == ("reset", text)


def is_idle(served):
    view = served.view()
    return view["jobs"]["running"] + view["jobs"]["submitted"] == 0


def test_cancelling_a_running_job_stops_it_and_spares_the_others(served):
    doomed = served.submit(**ENDLESS)
    other = served.submit(prompt="Hello", max_tokens=30, **GREEDY)
    wait_for(lambda: served.job(doomed)["progress"]["completion_tokens"])
    assert served.post(f"/jobs/{doomed}/cancel").json()["status"] == "cancelled"
    assert texts(served.result(other)) == texts(served.complete(prompt="Hello", max_tokens=30, **GREEDY))
    assert served.post(f"/jobs/{other}/cancel").json()["status"] == "finished"
    assert is_idle(served)


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_cancels_the_job(served, stream):
    if stream:
        with served.post("/v1/completions", ENDLESS | {"stream": True}, stream=True) as response:
            assert next(response.iter_lines()).startswith(b"data: {")
    else:
        with closing(http.client.HTTPConnection("127.0.0.1", served.port)) as caller:
            caller.request("POST", "/v1/completions", json.dumps(ENDLESS))
            wait_for(lambda: served.view()["jobs"]["running"], "the job to run")
    wait_for(lambda: served.get("/jobs?limit=1").json()["data"][0]["status"] == "cancelled")
    assert is_idle(served)
