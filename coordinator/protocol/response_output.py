"""From a chat's reply to a response of OpenAI's Responses API, whole or as events. One writer makes both.

A chat reply has its reasoning, its text and its calls, but not their order. So a stream holds the calls until the
end, and has the same items as a later retrieval.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from ..errors import Problem
from .response_bodies import Json, encode_reasoning
from .response_request import DeclaredTool, Settings, in_own_words

LATE = "late"  # ends the id of a stream's item for reasoning that came after the text began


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


def response_id_of(item: str) -> str:
    """An output item's id is its kind, the digits of its response's id and, for a call, a number."""
    return "resp_" + item.partition("_")[2].partition("_")[0]


def status_of(finish_reason: str | None) -> str:
    return "incomplete" if finish_reason == "length" else "completed"


def response(id: str, settings: Settings, state: State, output: list[Json]) -> Json:
    error = None
    if state.problem is not None:
        problem = in_own_words(state.problem, settings)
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
    is_reasoning: bool
    texts: list[str] = field(default_factory=list)
    logprobs: list[Json] = field(default_factory=list)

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


@dataclass
class _Call:
    id: str
    name: str
    arguments: list[str] = field(default_factory=list)


class OutputWriter:
    """Turns the choices of a chat's chunks, or the one of its reply, into output items and their events."""

    def __init__(self, id: str, tools: Mapping[str, DeclaredTool]) -> None:
        self.items: list[Json] = []  # that are done
        self.status = "in_progress"
        self._digits = id.removeprefix("resp_")
        self._tools = tools
        self._open: _OpenItem | None = None
        self._late: list[str] = []
        self._calls: list[_Call] = []
        self._logprobs: list[Json] = []  # of tokens whose text may be yet to come
        self._events: list[Json] = []

    def write(self, choice: Json) -> list[Json]:
        """Returns the events, without sequence numbers."""
        said = choice.get("delta") or choice.get("message") or {}
        self._logprobs += (choice["logprobs"] or {}).get("content", ())
        if reasoning := said.get("reasoning_content"):
            self._take_logprobs(reasoning)
            if self._open is not None and not self._open.is_reasoning:
                self._late.append(reasoning)
            else:
                self._add(f"rs_{self._digits}", reasoning, is_reasoning=True)
        if content := said.get("content"):
            self._add(f"msg_{self._digits}", content, is_reasoning=False)
        for call in said.get("tool_calls") or ():
            if call.get("id"):
                self._calls.append(_Call(call["id"], call["function"]["name"]))
            self._calls[-1].arguments.append(call["function"].get("arguments", ""))
        if choice["finish_reason"] is not None:
            self._finish(status_of(choice["finish_reason"]))
        return self._take_events()

    def break_off(self) -> list[Json]:
        """The events that end the output of a job that has failed."""
        self._close("incomplete")
        return self._take_events()

    def _finish(self, status: str) -> None:
        if status == "completed" and not self._calls:
            self._add(f"msg_{self._digits}", "", is_reasoning=False)  # clients look for a message, even an empty one
        self._close("completed" if self._calls else status)
        if self._late:
            is_second = self.items[0]["type"] == "reasoning"
            self._add(f"rs_{self._digits}" + f"_{LATE}" * is_second, "".join(self._late), is_reasoning=True)
            self._close(status)
        for number, call in enumerate(self._calls):
            self._write_call(number, call)
        self.status = status

    def _add(self, id: str, text: str, is_reasoning: bool) -> None:
        if self._open is None or self._open.id != id:
            self._close("completed")
            self._open = _OpenItem(id, is_reasoning)
            self._emit("output_item.added", item=self._open.view("in_progress", []))
            self._emit("content_part.added", item_id=id, content_index=0, part=self._open.part())
        if not text:
            return
        self._open.texts.append(text)
        if is_reasoning:
            self._emit("reasoning_text.delta", item_id=id, content_index=0, delta=text)
        else:
            self._open.logprobs += (logprobs := self._take_logprobs(text))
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

    def _write_call(self, number: int, call: _Call) -> None:
        tool, text = self._tools.get(call.name) or DeclaredTool(call.name), "".join(call.arguments)
        id, kind, key = f"fc_{self._digits}_{number}", "function_call", "arguments"
        if tool.custom:
            id, kind, key, text = f"ctc_{self._digits}_{number}", "custom_tool_call", "input", _custom_input(text)
        item = {"id": id, "type": kind, "call_id": call.id, "name": tool.name}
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

    def _take_logprobs(self, text: str) -> list[Json]:
        """Those of the tokens that spell the text. A chat has every token's, those of marks and calls too."""
        tokens, wanted = self._logprobs, text.encode()
        spelled = b"".join(bytes(token["bytes"]) for token in tokens)
        start = spelled.find(wanted)
        # If it is not there, it began in a token that was already taken, or a call lies inside it.
        start, end = (0, len(spelled)) if start < 0 else (start, start + len(wanted))
        taken, at, count = [], 0, 0
        while at < end:
            token, count = tokens[count], count + 1
            at += len(token["bytes"])
            if token["bytes"] and at > start:
                taken.append(token)
        self._logprobs = tokens[count:]
        return taken


def _custom_input(arguments: str) -> str:
    """A model may name the argument otherwise. If it gives several, the tool gets their JSON and can object."""
    try:
        given = msgspec.json.decode(arguments, type=dict[str, str])
    except msgspec.DecodeError:
        return arguments
    return next(iter(given.values())) if len(given) == 1 else arguments


def _usage(usage: Json) -> Json:
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
    reasoning = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens", 0)
    return {
        "input_tokens": usage["prompt_tokens"],
        "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
        "output_tokens": usage["completion_tokens"],
        "output_tokens_details": {"reasoning_tokens": reasoning},
        "total_tokens": usage["total_tokens"],
    }
