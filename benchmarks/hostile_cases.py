"""The costly requests of `benchmarks.hostile`, sized by the coordinator's own limits."""

import json
import socket
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import Any

import requests

from tests.support.cluster import Cluster, wait_for
from towline.coordinator.api.files import MAX_FILE_BYTES
from towline.coordinator.api.middleware import MAX_BODY_BYTES
from towline.coordinator.api.models import MAX_DETOKENIZED
from towline.coordinator.batches.jsonl import MAX_LINE_BYTES
from towline.coordinator.protocol.bodies import MAX_CHOICES, MAX_LISTED_IDS, MAX_TOOLS
from towline.coordinator.protocol.job_spec import MAX_LOGPROBS, MAX_SENT_TOKENS, MAX_SEQUENCES, MAX_STOP_BYTES
from towline.coordinator.protocol.json_limits import MAX_CHARACTERS, MAX_OBJECTS, MAX_VALUES
from towline.coordinator.protocol.model import MAX_CHAT_CHARACTERS
from towline.coordinator.service.pools import MEDIUM_BYTES
from towline.coordinator.store.batches import MAX_REQUESTS

CONTEXT = 32768
LETTER = 67  # "a", to the tiny model's tokenizer
_RUN_SECONDS = 2.0  # for which work that would take minutes is left running
_CROWD = 500  # connections at once
_TAKEN, _REFUSED, _EITHER = (200, 202), (400,), (200, 202, 400)


class UnexpectedAnswerError(Exception):
    """The case did not do what it is there to measure."""


class Neighbour:
    def __init__(self, cluster: Cluster, scale: float) -> None:
        self._cluster = cluster
        self._scale = scale
        self._statuses = Counter[str]()
        self._jobs: list[str] = []
        self._connections = ExitStack()

    @property
    def answers(self) -> str:
        return ", ".join(f"{count} x {status}" for status, count in sorted(self._statuses.items()) if count)

    def part(self, limit: float) -> int:
        return max(1, int(limit * self._scale))

    def send(self, method: str, path: str, expected: tuple[int, ...] = _TAKEN, **options: Any) -> requests.Response:
        response = self._cluster.request(method, path, timeout=300, **options)
        self._statuses[str(response.status_code)] += 1
        if response.status_code not in expected:
            raise UnexpectedAnswerError(f"{method} {path}: {response.status_code} {response.text[:200]}")
        if response.status_code == 202:
            self._jobs.append(response.json()["id"])
        return response

    def post(self, path: str, body: object, expected: tuple[int, ...] = _TAKEN, **options: Any) -> requests.Response:
        return self.send("POST", path, expected, data=body if isinstance(body, bytes) else _json(body), **options)

    def run(self, body: object, expected: tuple[int, ...] = _TAKEN, seconds: float = _RUN_SECONDS) -> str | None:
        """Submits a job, and lets it run for a while."""
        if id := self.post("/jobs", body, expected).json().get("id"):
            job = self._cluster.job(id, wait=seconds)
            if job["status"] == "failed":
                raise UnexpectedAnswerError(f"its job failed: {job['error']['message']}")
        return id

    def upload(self, content: bytes) -> str:
        return self.send("POST", "/v1/files", data={"purpose": "batch"}, files={"file": ("f", content)}).json()["id"]

    def batch(self, lines: list[bytes], seconds: float = _RUN_SECONDS) -> None:
        """Lets it run for a while, and waits for its report."""
        order = {"input_file_id": self.upload(b"\n".join(lines)), "endpoint": "/v1/completions"}
        path = "/v1/batches/" + self.post("/v1/batches", order | {"completion_window": "24h"}).json()["id"]
        deadline = time.monotonic() + seconds

        def ended() -> bool:
            status = self._cluster.get(path).json()["status"]
            if status == "failed":
                raise UnexpectedAnswerError(f"its batch failed: {self._cluster.get(path).json()['errors']}")
            if status == "in_progress" and time.monotonic() > deadline:
                self._cluster.post(f"{path}/cancel")
            return status in ("completed", "cancelled")

        wait_for(ended, "the batch to end", 300, pause=0.2)

    def hold(
        self,
        count: int,
        method: str,
        path: str,
        body: bytes = b"",
        unsent: int = 0,
        headers: str = "",
        seconds: float = _RUN_SECONDS,
    ) -> None:
        """Sends a request on each of many connections, and reads nothing. Its last `unsent` bytes never come."""
        head = f"{method} {path} HTTP/1.1\r\n{headers}Content-Length: {len(body) + unsent}\r\n\r\n".encode()
        silent = [self._connect() for _ in range(count)]
        at_once(count, lambda index: silent[index].sendall(head + body))

        def all_taken_in() -> bool:
            for connection in list(silent):
                connection.setblocking(False)
                with suppress(BlockingIOError):
                    status = connection.recv(12)[9:]
                    if status not in (b"200", b"429"):
                        raise UnexpectedAnswerError(f"{method} {path}: {status!r} {connection.recv(500)!r}")
                    self._statuses[status.decode()] += 1
                    silent.remove(connection)
            jobs = self._cluster.view()["jobs"]
            others = jobs["submitted"] + jobs["running"] - 1  # than the bystander's stream
            return bool(unsent) or len(silent) <= others

        wait_for(all_taken_in, "the calls to be answered or queued", 300, pause=0.2)
        time.sleep(seconds)
        self._statuses["waiting"] += len(silent)

    def until_idle(self) -> None:
        """But for the bystander's stream."""
        wait_for(lambda: self._cluster.view()["jobs"]["running"] <= 1, "the jobs to end", 300, pause=0.2)

    def leave(self) -> None:
        self._connections.close()
        for id in reversed(self._jobs):
            self._cluster.post(f"/jobs/{id}/cancel", stream=True).close()

    def _connect(self) -> socket.socket:
        return self._connections.enter_context(socket.create_connection((self._cluster.host, self._cluster.port)))


def at_once(count: int, work: Callable[[int], object], threads: int | None = None) -> None:
    with ThreadPoolExecutor(threads or count) as pool:
        list(pool.map(work, range(count)))


def _json(body: object) -> bytes:
    return json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode()


def _with_list(field: str, item: str, count: int) -> bytes:
    return f'{{"prompt":"a","max_tokens":1,"{field}":[{",".join([item] * count)}]}}'.encode()


def _chat(*contents: str) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": content} for content in contents]}


def _schema(schema: dict[str, Any]) -> dict[str, Any]:
    return {"prompt": "a", "response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def _tools(count: int, num_arguments: int, strict: bool) -> list[dict[str, Any]]:
    properties = {f"a{n}": {"type": "string"} for n in range(num_arguments)}
    function = {"strict": strict, "parameters": {"type": "object", "properties": properties}}
    return [{"type": "function", "function": function | {"name": f"f{n}"}} for n in range(count)]


def _line(number: int, body: dict[str, Any]) -> bytes:
    return _json({"custom_id": str(number), "method": "POST", "url": "/v1/completions", "body": body})


def _ids(count: int, seed: int = 0) -> list[int]:
    """Above 256, where Python no longer shares its integers. Different seeds start differently."""
    return [300 + seed % 200, 300 + seed // 200 % 200, *range(300, 500)][:count] + [300] * (count - 202)


def _many_prompts(count: int) -> dict[str, Any]:
    return {"prompt": [_ids(MAX_SENT_TOKENS // MAX_SEQUENCES, seed) for seed in range(count)], "max_tokens": 100}


def _scored(logprobs: int) -> dict[str, Any]:
    """The quickest way to a long reply: one prompt is scored once, and echoed in each choice."""
    prompt = _ids(logprobs // 21 // MAX_CHOICES - 1)
    return {"prompt": prompt, "n": MAX_CHOICES, "echo": True, "logprobs": 20, "max_tokens": 1}


CASES: dict[str, Callable[[Neighbour], None]] = {}


def case(function: Callable[[Neighbour], None]) -> Callable[[Neighbour], None]:
    CASES[function.__name__.replace("_", "-")] = function
    return function


@case
def wrong_items(user: Neighbour) -> None:
    """3.7 MB of strings in stop_token_ids, and lists that just pass as JSON with every item wrong"""
    user.post("/v1/completions", _with_list("stop_token_ids", '""', user.part(3.7e6 / 3)), _REFUSED)
    for field in ("stop_token_ids", "stop", "prompt", "messages"):
        user.post("/jobs", _with_list(field, "0.5", user.part(MAX_VALUES - 10)), _REFUSED)
    user.post("/jobs", {"prompt": "a"} | dict.fromkeys(map(str, range(user.part(MAX_OBJECTS - 10))), 1), _REFUSED)


@case
def small_values(user: Neighbour) -> None:
    """a body full of empty arrays, and the most values and objects that are decoded"""
    user.post("/jobs", _with_list("metadata", "[]", user.part(MAX_BODY_BYTES // 3 - 100)), _REFUSED)
    user.post("/jobs", _with_list("metadata", "1.2345678901234567e-300", user.part(MAX_VALUES - 10)))
    user.post("/jobs", _with_list("metadata", '{"a":1000}', user.part(MAX_OBJECTS // 2 - 10)))


@case
def emoji(user: Neighbour) -> None:
    """9.5 MB of emoji as a prompt, and then as many as a body holds, as a prompt and as a message"""
    for text in ("🍵" * user.part(9.5e6 / 4), "🍵" * user.part(MAX_CHARACTERS - 100)):
        user.post("/v1/completions", {"prompt": text}, _REFUSED)
    user.post("/v1/chat/completions", _chat(text), _REFUSED)


@case
def tokenize(user: Neighbour) -> None:
    """a million tokens of words, and one unbroken word as long as a body holds"""
    user.post("/tokenize", {"prompt": " the" * user.part(MAX_SENT_TOKENS)})
    user.post("/tokenize", {"prompt": "🍵" + "a" * user.part(MAX_CHARACTERS - 100)}, _EITHER)


@case
def detokenize(user: Neighbour) -> None:
    """2.9 MB of the longest token, and eight contexts of it"""
    user.post("/detokenize", {"tokens": [0] * user.part(2.9e6 / 2)}, _EITHER)
    user.post("/detokenize", {"tokens": [0] * user.part(8 * CONTEXT)})


@case
def messages(user: Neighbour) -> None:
    """a chat of as many messages as a body holds, one of control tokens' spellings, and one mostly of spaces"""
    user.post("/v1/chat/completions", _chat("🍵<" + " " * user.part(MAX_CHAT_CHARACTERS - 10)), _REFUSED)
    user.run(_chat(*["a"] * user.part(MAX_OBJECTS // 5 - 10)) | {"max_tokens": 1}, _EITHER, seconds=0.5)
    user.run(_chat("<|im_start|>" * user.part(160_000)) | {"max_tokens": 1}, _EITHER, seconds=0.5)


@case
def tools(user: Neighbour) -> None:
    """the most tools, loose and strict, and a forced call with 128 choices"""
    for strict in (False, True):
        user.run(_chat("a") | {"tools": _tools(user.part(MAX_TOOLS), 5, strict)}, _EITHER, seconds=0.5)
    user.run(_chat("a") | {"tools": _tools(user.part(20), 10, True), "tool_choice": "required", "n": MAX_CHOICES})


@case
def tool_rounds(user: Neighbour) -> None:
    """a chat of as many calls and results as a body holds, and one whose arguments are 1.5 MB of small values"""

    def send(arguments: list[str]) -> None:
        body = _chat("a") | {"tools": _tools(1, 1, False), "max_tokens": 1}
        for number, text in enumerate(arguments):
            call = {"id": str(number), "type": "function", "function": {"name": "f0", "arguments": text}}
            result = {"role": "tool", "tool_call_id": str(number), "content": "a"}
            body["messages"] += [{"role": "assistant", "tool_calls": [call]}, result]
        user.run(body, _EITHER, seconds=0.5)

    send(["{}"] * user.part(MAX_OBJECTS // 25))
    send([f'{{"a0":[{",".join(["[]"] * user.part(500_000))}]}}'])


@case
def other_apis(user: Neighbour) -> None:
    """as many messages as a body holds to Responses and to Messages, and the longest chat to count_tokens"""
    turns = [{"role": ("user", "assistant")[n % 2], "content": "a"} for n in range(user.part(MAX_OBJECTS // 5 - 10))]
    user.post("/v1/responses", {"input": turns, "max_output_tokens": 16}, _EITHER)
    user.post("/v1/messages", {"model": "tiny", "messages": turns, "max_tokens": 1}, _EITHER)
    user.post("/v1/messages/count_tokens", _chat("a " * user.part(MAX_CHAT_CHARACTERS // 2 - 10)) | {"model": "tiny"})


@case
def prompt_logprobs(user: Neighbour) -> None:
    """2 million prompt logprobs with their ranks, on completions; a chat's for a whole context"""
    body = _scored(user.part(MAX_LOGPROBS)) | {"echo": None, "logprobs": None, "prompt_logprobs": 20}
    user.post("/v1/completions", body | {"return_token_ids": True})
    user.post("/v1/chat/completions", _chat("~" * user.part(30_000)) | {"prompt_logprobs": 20, "max_tokens": 1})


@case
def stops(user: Neighbour) -> None:
    """a long stop that the reply follows and then leaves, and thousands of short ones with 128 choices"""
    length = user.part(MAX_STOP_BYTES // 8)  # which the reply has time to follow to its end
    forced = {"prompt": "a", "logit_bias": {LETTER: 100}, "max_tokens": 2 * length}
    user.run(forced | {"stop": ["a" * (length - 1) + last for last in "bcdefghi"]})
    user.run(forced | {"stop": [f"a{n:03x}" for n in range(user.part(MAX_STOP_BYTES // 4))], "n": MAX_CHOICES})


@case
def left_stop(user: Neighbour) -> None:
    """16 KB of stops, of which a schema makes the reply follow the long one and then leave it"""
    text = " the" * user.part(MAX_STOP_BYTES // 8 - 1)
    short = [f"{n:03x}~" for n in range(user.part(MAX_STOP_BYTES // 8))]
    body = _schema({"const": text + "!"}) | {"stop": [f'"{text}?', *short], "max_tokens": MAX_STOP_BYTES}
    user.run(body, seconds=30)


@case
def enum(user: Neighbour) -> None:
    """an enum of 14,000 values with 128 choices"""
    user.run(_schema({"enum": [f"v{n:05}" for n in range(user.part(14_000))]}) | {"n": MAX_CHOICES}, _EITHER)


@case
def schemas(user: Neighbour) -> None:
    """short schemas that are costly to compile: unions inside an allOf, huge counts, and a pattern with many states"""
    unions = [{"anyOf": [{"required": [f"{n}{key}"]} for key in "ab"]} for n in range(user.part(100))]
    user.run(_schema({"type": "object", "allOf": unions}), _EITHER)
    user.run(_schema({"type": "string", "pattern": f"^(a{{1000}}){{{user.part(1000)}}}$"}), _EITHER)
    user.run(_schema({"type": "string", "pattern": f"^(.*[aeiou].{{30}}){{{user.part(20)}}}$"}), _EITHER)
    user.run(_schema({"type": "array", "minItems": user.part(10**7)}), _EITHER)


@case
def repeated_settings(user: Neighbour) -> None:
    """the longest logit_bias, stop_token_ids and stop, for each of 4,096 sequences"""
    body = {"prompt": [[5]] * (MAX_SEQUENCES // MAX_CHOICES), "n": user.part(MAX_CHOICES), "stop": "~" * MAX_STOP_BYTES}
    bias = {f"{n % 512:0{4 + n // 512}}": 1 for n in range(MAX_LISTED_IDS)}
    user.run(body | {"logit_bias": bias, "stop_token_ids": [0] * MAX_LISTED_IDS})


@case
def endless_chat(user: Neighbour) -> None:
    """a chat with no max_tokens, 128 choices and 20 alternatives"""
    user.run(_chat("Hello") | {"n": user.part(MAX_CHOICES), "logprobs": True, "top_logprobs": 20, "ignore_eos": True})


@case
def logprobs(user: Neighbour) -> None:
    """a whole reply of 2 million logprobs, read again by callers who stop reading"""
    id = user.run(_scored(user.part(MAX_LOGPROBS)), seconds=100)
    if not user.send("GET", f"/jobs/{id}").content.endswith(b"}}}"):
        raise UnexpectedAnswerError("its job did not finish")
    user.hold(user.part(_CROWD // 5), "GET", f"/jobs/{id}")
    user.hold(user.part(_CROWD // 5), "GET", f"/jobs/{id}/events")


@case
def streamed_logprobs(user: Neighbour) -> None:
    """a stream of 2 million logprobs, read to its end"""
    if not user.post("/v1/completions", _scored(user.part(MAX_LOGPROBS)) | {"stream": True}).content.endswith(b"]\n\n"):
        raise UnexpectedAnswerError("its stream broke off")


@case
def unread_replies(user: Neighbour) -> None:
    """150 long texts from /detokenize and 10 streams of 2 million logprobs, which nobody reads"""
    user.hold(user.part(150), "POST", "/detokenize", _json({"tokens": [0] * MAX_DETOKENIZED}))
    for _ in range(user.part(10)):
        user.hold(1, "POST", "/v1/completions", _json(_scored(MAX_LOGPROBS) | {"stream": True}), seconds=0)
        user.until_idle()


@case
def slow_schemas(user: Neighbour) -> None:
    """50 different schemas at once, each of which is compiled until it reaches a limit"""

    def send(number: int) -> None:
        cases = [{"anyOf": [{"required": [f"{n}{kind}{number}"]} for kind in "ab"]} for n in range(30)]
        user.post("/jobs", _schema({"type": "object", "allOf": cases}), _REFUSED)

    at_once(user.part(50), send)


@case
def many_choices(user: Neighbour) -> None:
    """n: 64 with max_tokens: 30000"""
    user.run({"prompt": "a", "n": user.part(64), "max_tokens": 30_000, "ignore_eos": True})


@case
def long_prompt(user: Neighbour) -> None:
    """a prompt of 30,000 tokens, read to its end"""
    user.post("/v1/completions", {"prompt": _ids(user.part(30_000), user.part(10)), "max_tokens": 1})


@case
def long_queue(user: Neighbour) -> None:
    """2,000 queued /jobs"""
    body = {"prompt": "a", "max_tokens": 2000, "ignore_eos": True}
    at_once(user.part(2000), lambda _: user.post("/jobs", body), threads=8)
    user.send("GET", "/jobs?limit=1000&search=nothing")
    user.send("GET", "/jobs?limit=1000")
    time.sleep(_RUN_SECONDS)


@case
def many_prompts(user: Neighbour) -> None:
    """4,096 prompts with a million tokens in all, and a retry that is spaced otherwise"""
    body, key = _many_prompts(user.part(MAX_SEQUENCES)), {"Idempotency-Key": str(time.time())}
    user.post("/jobs", body, headers=key)
    user.post("/jobs", json.dumps(body, indent=2).encode(), headers=key)
    time.sleep(_RUN_SECONDS)


@case
def large_jobs(user: Neighbour) -> None:
    """20 jobs of a million tokens each, at once"""
    body = _json(_many_prompts(MAX_SEQUENCES))
    at_once(user.part(20), lambda _: user.post("/jobs", body))
    time.sleep(_RUN_SECONDS)


@case
def watched_jobs(user: Neighbour) -> None:
    """40 queued jobs of a million tokens each, waited for, followed and cancelled all at once"""
    body = _json(_many_prompts(MAX_SEQUENCES))
    paths = [f"/jobs/{user.post('/jobs', body).json()['id']}" for _ in range(user.part(40))]
    at_once(len(paths), lambda index: user.send("GET", f"{paths[index]}?wait=5", stream=True).close())
    for path in paths:
        user.hold(1, "GET", f"{path}/events", seconds=0)
    at_once(len(paths), lambda index: user.send("POST", f"{paths[index]}/cancel", stream=True).close())


@case
def large_calls(user: Neighbour) -> None:
    """20 callers who each wait for a million tokens to be read"""
    user.hold(user.part(20), "POST", "/v1/completions", _json(_many_prompts(MAX_SEQUENCES)))


@case
def wide_calls(user: Neighbour) -> None:
    """500 callers who each wait for 4,096 sequences, asked for in 200 bytes"""
    body = {"prompt": [[5]] * (MAX_SEQUENCES // MAX_CHOICES), "n": MAX_CHOICES, "max_tokens": 1000, "ignore_eos": True}
    user.hold(user.part(_CROWD), "POST", "/v1/completions", _json(body))


@case
def unfinished_bodies(user: Neighbour) -> None:
    """500 bodies and 250 uploads that never end"""
    user.hold(user.part(_CROWD), "POST", "/jobs", b" " * (MEDIUM_BYTES - 1), unsent=1)
    form = b'--b\r\nContent-Disposition: form-data; name="file"; filename="f"\r\n\r\n' + b" " * 1_000_000
    user.hold(user.part(_CROWD // 2), "POST", "/v1/files", form, 1, "Content-Type: multipart/form-data; boundary=b\r\n")


@case
def files(user: Neighbour) -> None:
    """a file of 200 MB, 100 downloads that stop reading, and 50 uploads at once"""
    id = user.upload(b"a" * user.part(MAX_FILE_BYTES))
    user.hold(user.part(_CROWD // 5), "GET", f"/v1/files/{id}/content")
    at_once(user.part(_CROWD // 10), lambda _: user.upload(b"a" * 2**21))


@case
def batch_lines(user: Neighbour) -> None:
    """a batch of lines of 4 MB: token ids, emoji and empty arrays"""
    bodies = [
        _many_prompts(4000),
        {"prompt": "🍵" * (MAX_LINE_BYTES // 4 - 100)},
        {"prompt": "a", "metadata": [[]] * (MAX_LINE_BYTES // 3 - 100)},
    ]
    user.batch([_line(number, bodies[number % 3]) for number in range(user.part(30))], seconds=user.part(8))


@case
def batch_size(user: Neighbour) -> None:
    """a batch of 50,000 requests, cancelled"""
    user.batch([_line(number, {"prompt": "a"}) for number in range(user.part(MAX_REQUESTS))])
