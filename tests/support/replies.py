"""What a reply or a stream says, in a form that can be compared with another's."""

import json
from collections import defaultdict
from copy import deepcopy
from dataclasses import dataclass, field


@dataclass
class Said:
    """One choice."""

    text: str = ""
    tokens: list[str] = field(default_factory=list)  # if logprobs were asked for
    endings: list[str] = field(default_factory=list)


def texts(reply):
    return [choice["text"] for choice in reply["choices"]]


def counts(usage):
    """Without its details, since what the prefix cache has depends on earlier requests."""
    return {name: dict(usage)[name] for name in ("prompt_tokens", "completion_tokens", "total_tokens")}


def said(*chunks):
    """By choice, from a whole reply or from a stream's chunks."""
    choices = defaultdict(Said)
    for chunk in chunks:
        assert "error" not in chunk, chunk
        for piece in chunk["choices"]:
            choice = choices[piece["index"]]
            choice.text += piece["text"]
            choice.tokens += piece["logprobs"]["tokens"] if piece["logprobs"] else []
            choice.endings += filter(None, [piece["finish_reason"]])
    return dict(choices)


def stream(cluster, route="/v1/completions", **body):
    """The chunks of a streamed reply, as they come."""
    with cluster.post(route, body | {"stream": True}, stream=True) as response:
        assert response.ok, response.text
        for line in response.iter_lines(chunk_size=None):
            if line == b"data: [DONE]":
                return
            if line.startswith(b"data: "):
                yield json.loads(line[6:])
    raise AssertionError("the stream ended without [DONE]")


def calls_of(message):
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    return tuple((function["name"], json.loads(function["arguments"])) for function in functions)


def joined_chat(chunks):
    """The reply that a chat's chunks join to, without its usage."""
    reply, choices = {}, defaultdict(lambda: {"message": {"role": "assistant", "content": None, "refusal": None}})
    for chunk in chunks:
        assert "error" not in chunk, chunk
        reply |= {key: value for key, value in chunk.items() if key not in ("usage", "prompt_logprobs")}
        if "prompt_logprobs" in chunk:
            reply.setdefault("prompt_logprobs", []).extend(chunk["prompt_logprobs"])
        for piece in chunk["choices"]:
            choice = choices[piece["index"]]
            assert not choice.get("finish_reason"), "a chunk came after its choice's last"
            _add_delta(choice["message"], piece["delta"])
            choice |= {key: value for key, value in piece.items() if key not in ("delta", "logprobs", "token_ids")}
            if "token_ids" in piece:
                choice.setdefault("token_ids", []).extend(piece["token_ids"])
            if choice.setdefault("logprobs", None) and piece["logprobs"]:
                choice["logprobs"]["content"] += piece["logprobs"]["content"]
            elif piece["logprobs"]:
                choice["logprobs"] = deepcopy(piece["logprobs"])
    return reply | {"object": "chat.completion", "choices": [choices[index] for index in range(len(choices))]}


def _add_delta(message, delta):
    for key in delta.keys() & {"content", "reasoning_content"}:
        message[key] = (message.get(key) or "") + delta[key]
    for call in delta.get("tool_calls", ()):
        assert call["index"] == len(message.setdefault("tool_calls", []))
        message["tool_calls"].append({key: value for key, value in call.items() if key != "index"})
