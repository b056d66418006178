"""What a reply or a stream says, in a form that can be compared with another's."""

import json
from collections import defaultdict
from dataclasses import dataclass, field


@dataclass
class Said:
    """One choice."""

    text: str = ""
    tokens: list[str] = field(default_factory=list)  # if logprobs were asked for
    endings: list[str] = field(default_factory=list)


def texts(reply):
    return [choice["text"] for choice in reply["choices"]]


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


def stream(cluster, **body):
    """The chunks of a streamed completion, as they come."""
    with cluster.post("/v1/completions", body | {"stream": True}, stream=True) as response:
        assert response.ok, response.text
        for line in response.iter_lines(chunk_size=None):
            if line == b"data: [DONE]":
                return
            if line.startswith(b"data: "):
                yield json.loads(line[6:])
    raise AssertionError("the stream ended without [DONE]")
