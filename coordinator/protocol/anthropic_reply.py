"""A chat reply as a message of Anthropic's Messages API, and chat chunks as its stream's events."""

from collections.abc import Iterator

from msgspec import Raw
from msgspec.json import decode

from .translation import Json, cached_and_reasoning, encode_reasoning


class MessageWriter:
    """Writes one reply: whole with `message`, or as the events of `start`, then of `events` for each chunk."""

    def __init__(self, max_tokens: int, omit_thinking: bool) -> None:
        self._max_tokens = max_tokens
        self._omit_thinking = omit_thinking
        self._index = -1  # of the latest block
        self._open: str | None = None  # its type, until it is closed
        self._omitted: list[str] = []
        self._ending: Json = {}  # the choice that had the finish reason

    def message(self, result: bytes) -> Json:
        reply = decode(result)
        (choice,) = reply["choices"]
        said, blocks = choice["message"], list[Json]()
        if thinking := said.get("reasoning_content"):
            shown, omitted = ("", thinking) if self._omit_thinking else (thinking, "")
            blocks.append({"type": "thinking", "thinking": shown, "signature": encode_reasoning(omitted)})
        if said["content"]:
            blocks.append({"type": "text", "text": said["content"]})
        # As the model wrote them, so that a stream has the same, to the last digit.
        blocks += [_tool_use(call, Raw(call["function"]["arguments"])) for call in said.get("tool_calls") or ()]
        message = _message(reply["id"], reply["model"], blocks, _usage(reply["usage"]))
        return message | self._stop(choice, reply["usage"])

    def start(self, id: str, model: str | None, num_prompt_tokens: int) -> Json:
        """What the prefix cache had is known only at the end, so `message_delta` corrects this usage."""
        usage = _usage({"prompt_tokens": num_prompt_tokens, "completion_tokens": 0})
        return {"type": "message_start", "message": _message(id, model or "", [], usage)}

    def events(self, chunk: Json) -> Iterator[Json]:
        """The last chunk must be that of the usage."""
        for choice in chunk["choices"]:
            yield from self._blocks(choice["delta"])
            if choice["finish_reason"]:
                self._ending = choice
        if usage := chunk.get("usage"):
            yield from self._close()
            yield {"type": "message_delta", "delta": self._stop(self._ending, usage), "usage": _usage(usage)}
            yield {"type": "message_stop"}

    def _blocks(self, delta: Json) -> Iterator[Json]:
        if thinking := delta.get("reasoning_content"):
            if self._open != "thinking":
                yield from self._begin({"type": "thinking", "thinking": "", "signature": ""})
            if self._omit_thinking:
                self._omitted.append(thinking)
            else:
                yield self._delta(type="thinking_delta", thinking=thinking)
        if text := delta.get("content"):
            if self._open != "text":
                yield from self._begin({"type": "text", "text": ""})
            yield self._delta(type="text_delta", text=text)
        for call in delta.get("tool_calls") or ():
            if call.get("id"):
                yield from self._begin(_tool_use(call, {}))
            if arguments := call["function"].get("arguments"):
                yield self._delta(type="input_json_delta", partial_json=arguments)

    def _begin(self, block: Json) -> Iterator[Json]:
        yield from self._close()
        self._index += 1
        self._open = block["type"]
        yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _delta(self, **delta: str) -> Json:
        return {"type": "content_block_delta", "index": self._index, "delta": delta}

    def _close(self) -> Iterator[Json]:
        if self._open == "thinking":
            yield self._delta(type="signature_delta", signature=encode_reasoning("".join(self._omitted)))
            self._omitted.clear()
        if self._open is not None:
            yield {"type": "content_block_stop", "index": self._index}
        self._open = None

    def _stop(self, choice: Json, usage: Json) -> Json:
        sequence = None
        if choice["finish_reason"] == "tool_calls":
            reason = "tool_use"
        elif choice["finish_reason"] == "length":
            reason = "max_tokens" if usage["completion_tokens"] >= self._max_tokens else "model_context_window_exceeded"
        elif isinstance(choice.get("stop_reason"), str):
            reason, sequence = "stop_sequence", choice["stop_reason"]
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}


def _message(id: str, model: str, blocks: list[Json], usage: Json) -> Json:
    head = {"id": id, "type": "message", "role": "assistant", "model": model}
    return head | {"content": blocks, "stop_reason": None, "stop_sequence": None, "usage": usage}


def _tool_use(call: Json, input: object) -> Json:
    return {"type": "tool_use", "id": call["id"], "name": call["function"]["name"], "input": input}


def _usage(usage: Json) -> Json:
    """Anthropic's `input_tokens` are only those that no cache had."""
    cached, thinking = cached_and_reasoning(usage)
    return {
        "input_tokens": usage["prompt_tokens"] - cached,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": cached,
        "output_tokens": usage["completion_tokens"],
        "output_tokens_details": {"thinking_tokens": thinking},
    }
