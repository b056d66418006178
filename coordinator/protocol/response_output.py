"""From a chat's reply to a response of OpenAI's Responses API, whole or as events. One writer makes both.

A chat reply has its reasoning, its text and its calls, but not their order. So items come in that order, and what a
model writes out of it is late: a stream holds it until the end, and a whole reply has it in the first item of its kind.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, TypedDict, cast

import msgspec

from ..errors import Problem
from .response_request import DeclaredTool, Settings, in_own_words
from .translation import Json, cached_and_reasoning, encode_reasoning

LATE = "late"  # ends the id of a stream's item that is the second of its kind
_REASONING, _MESSAGE = "rs", "msg"  # start an item's id


@dataclass(frozen=True, kw_only=True)
class State:
    """All of a response but its id, its settings and its output."""

    status: str
    model: str | None
    created: float
    ended: float | None = None
    fingerprint: str | None = None
    problem: Problem | None = None
    usage: Json | None = None  # a chat's


class _Logprob(msgspec.Struct):
    token: str
    logprob: float
    bytes: list[int]
    top_logprobs: msgspec.Raw  # as objects, a reply's alternatives could take a gigabyte


class _Logprobs(msgspec.Struct):
    content: list[_Logprob]


class _Choice(TypedDict):
    message: Json
    logprobs: _Logprobs | None
    finish_reason: str


class _Reply(TypedDict):
    choices: list[_Choice]
    usage: Json


def read_reply(result: bytes) -> Json:
    """What a response needs of a chat's reply."""
    return cast("Json", msgspec.json.decode(result, type=_Reply))


def response_id_of(item: str) -> str:
    """An output item's id is its kind, the digits of its response's id and, for a call, a number."""
    return "resp_" + item.partition("_")[2].partition("_")[0]


def status_of(finish_reason: str | None) -> str:
    return "incomplete" if finish_reason == "length" else "completed"


def response(id: str, settings: Settings, state: State, output: list[Json]) -> Json:
    error = None
    if state.problem is not None:
        problem = in_own_words(settings, state.problem)
        # The API's codes are few, and clients retry on `server_error`.
        error = problem.body() | {"code": "invalid_prompt" if problem.status < 500 else "server_error"}
    return {
        "id": id,
        "object": "response",
        "status": state.status,
        "model": state.model or "",
        "system_fingerprint": state.fingerprint,
        "created_at": int(state.created),
        "completed_at": int(state.ended) if state.ended and state.status == "completed" else None,
        "error": error,
        "incomplete_details": {"reason": "max_output_tokens"} if state.status == "incomplete" else None,
        "output": output,
        "usage": state.usage and _usage(state.usage),
        **msgspec.json.decode(settings.echoed),
    }


def output_items(id: str, tools: Mapping[str, DeclaredTool], reply: Json) -> list[Json]:
    writer = OutputWriter(id, tools)
    writer.write(reply["choices"][0])
    return writer.items


@dataclass
class _OpenItem:
    id: str
    texts: list[str] = field(default_factory=list)
    logprobs: list[_Logprob] = field(default_factory=list)

    @property
    def is_reasoning(self) -> bool:
        return self.id.startswith(_REASONING)

    def part(self) -> Json:
        text = "".join(self.texts)
        if self.is_reasoning:
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": list(self.logprobs)}

    def view(self, status: str, content: list[Json]) -> Json:
        if not self.is_reasoning:
            return {"id": self.id, "type": "message", "role": "assistant", "status": status, "content": content}
        encoded = encode_reasoning(content[0]["text"]) if content else None
        item = {"id": self.id, "type": "reasoning", "status": status, "summary": []}
        return item | {"content": content, "encrypted_content": encoded}


class OutputWriter:
    """Turns the choices of a chat's chunks, or the one of its reply, into output items and their events."""

    def __init__(self, id: str, tools: Mapping[str, DeclaredTool]) -> None:
        self.items: list[Json] = []  # that are done
        self.status = "in_progress"
        self._digits = id.removeprefix("resp_")
        self._tools = tools
        self._open: _OpenItem | None = None
        self._late: dict[str, _OpenItem] = {}  # by kind
        self._num_calls = 0
        self._logprobs: list[_Logprob] = []  # of tokens whose text may be yet to come
        self._events: list[Json] = []

    def write(self, choice: Json) -> list[Json]:
        """Returns the events, without sequence numbers."""
        said = choice.get("delta") or choice.get("message") or {}
        if choice["logprobs"]:
            self._logprobs += msgspec.json.decode(msgspec.json.encode(choice["logprobs"]), type=_Logprobs).content
        if reasoning := said.get("reasoning_content"):
            self._take_logprobs(reasoning)
            self._write_text(_REASONING, reasoning, [])
        if content := said.get("content"):
            self._write_text(_MESSAGE, content, self._take_logprobs(content))
        for call in said.get("tool_calls") or ():  # each comes whole
            self._write_call(call)
        if choice["finish_reason"] is not None:
            self.status = status_of(choice["finish_reason"])
            if self.status == "completed" and not self._num_calls:
                self._write_text(_MESSAGE, "", [])  # clients look for a message, even an empty one
            self._finish(self.status)
        return self._take_events()

    def break_off(self) -> list[Json]:
        """The events that end the output of a job that has failed."""
        self._finish("incomplete")
        return self._take_events()

    def _finish(self, status: str) -> None:
        self._close(status)
        for item in self._late.values():
            self._add(item.id, "".join(item.texts), item.logprobs)
            self._close(status)

    def _write_text(self, kind: str, text: str, logprobs: list[_Logprob]) -> None:
        id = f"{kind}_{self._digits}"
        if not (self._num_calls or (kind == _REASONING and self._open and not self._open.is_reasoning)):
            self._add(id, text, logprobs)
            return
        if kind not in self._late:
            self._late[kind] = _OpenItem(f"{id}_{LATE}" if any(item["id"] == id for item in self.items) else id)
        self._late[kind].texts.append(text)
        self._late[kind].logprobs += logprobs

    def _add(self, id: str, text: str, logprobs: list[_Logprob]) -> None:
        if self._open is None or self._open.id != id:
            self._close("completed")
            self._open = _OpenItem(id)
            self._emit("output_item.added", item=self._open.view("in_progress", []))
            self._emit("content_part.added", item_id=id, content_index=0, part=self._open.part())
        if not text:
            return
        self._open.texts.append(text)
        self._open.logprobs += logprobs
        if self._open.is_reasoning:
            self._emit("reasoning_text.delta", item_id=id, content_index=0, delta=text)
        else:
            self._emit("output_text.delta", item_id=id, content_index=0, delta=text, logprobs=logprobs)

    def _close(self, status: str) -> None:
        if (item := self._open) is None:
            return
        self._open, part = None, item.part()
        if item.is_reasoning:
            self._emit("reasoning_text.done", item_id=item.id, content_index=0, text=part["text"])
        else:
            self._emit("output_text.done", item_id=item.id, content_index=0, text=part["text"], logprobs=item.logprobs)
        self._emit("content_part.done", item_id=item.id, content_index=0, part=part)
        self._done(item.view(status, [part]))

    def _write_call(self, call: Json) -> None:
        self._close("completed")
        self._logprobs.clear()  # they are the call's
        number, self._num_calls = self._num_calls, self._num_calls + 1
        name, text = call["function"]["name"], call["function"]["arguments"]
        tool = self._tools.get(name) or DeclaredTool(name)
        id, kind, key = f"fc_{self._digits}_{number}", "function_call", "arguments"
        if tool.custom:
            id, kind, key, text = f"ctc_{self._digits}_{number}", "custom_tool_call", "input", _custom_input(text)
        item = {"id": id, "type": kind, "call_id": call["id"], "name": tool.name}
        item |= {"namespace": tool.namespace} if tool.namespace else {}
        self._emit("output_item.added", item=item | {key: "", "status": "in_progress"})
        self._emit(f"{kind}_{key}.delta", item_id=id, delta=text)
        self._emit(f"{kind}_{key}.done", item_id=id, name=tool.name, **{key: text})
        self._done(item | {key: text, "status": "completed"})

    def _done(self, item: Json) -> None:
        self._emit("output_item.done", item=item)
        self.items.append(item)

    def _emit(self, name: str, /, **fields: Any) -> None:
        self._events.append({"type": f"response.{name}", "output_index": len(self.items)} | fields)

    def _take_events(self) -> list[Json]:
        events, self._events = self._events, []
        return events

    def _take_logprobs(self, text: str) -> list[_Logprob]:
        """Those of the tokens that spell the text. A chat has every token's, those of marks and calls too."""
        tokens, wanted = self._logprobs, text.encode()
        start = _find(wanted, [bytes(token.bytes) for token in tokens])
        # If it is not there, it began in a token that was already taken, or a call lies inside it.
        start, end = (0, sum(len(token.bytes) for token in tokens)) if start < 0 else (start, start + len(wanted))
        taken, at, count = [], 0, 0
        while at < end:
            token, count = tokens[count], count + 1
            at += len(token.bytes)
            if token.bytes and at > start:
                taken.append(token)
        self._logprobs = tokens[count:]
        return taken


def _find(wanted: bytes, tokens: list[bytes]) -> int:
    """Where the tokens spell it, or -1. The start of a token comes first, since a short answer may lie in a mark."""
    spelled = b"".join(tokens)
    for token, end in zip(tokens, accumulate(map(len, tokens)), strict=True):
        for start in (end - len(token), end - len(token.lstrip())):
            if spelled.startswith(wanted, start):
                return start
    return spelled.find(wanted)


def _custom_input(arguments: str) -> str:
    """A model may name the argument otherwise. If it gives several, the tool gets their JSON and can object."""
    try:
        given = msgspec.json.decode(arguments, type=dict[str, str])
    except msgspec.DecodeError:
        return arguments
    return next(iter(given.values())) if len(given) == 1 else arguments


def _usage(usage: Json) -> Json:
    cached, reasoning = cached_and_reasoning(usage)
    return {
        "input_tokens": usage["prompt_tokens"],
        "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
        "output_tokens": usage["completion_tokens"],
        "output_tokens_details": {"reasoning_tokens": reasoning},
        "total_tokens": usage["total_tokens"],
    }
