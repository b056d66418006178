"""Checks responses and their events against the `openai` package's types, which its client does not enforce."""

import json

from openai.types.responses import Response, ResponseItemList, ResponseStreamEvent
from pydantic import TypeAdapter

_EVENT = TypeAdapter(ResponseStreamEvent)


def checked(answer):
    """The JSON of an HTTP answer that holds a response or a list of items."""
    assert answer.status_code == 200, answer.text
    (ResponseItemList if answer.json()["object"] == "list" else Response).model_validate_json(answer.text, strict=True)
    return answer.json()


def events_of(answer):
    assert answer.status_code == 200, answer.text
    events = []
    for block in answer.content.decode().split("\n\n"):
        if fields := dict(line.split(": ", 1) for line in block.split("\n") if line not in ("", ":")):
            events.append(json.loads(fields["data"]))
            assert _EVENT.validate_json(fields["data"], strict=True).type == fields["event"]
    return events


def gist(output):
    """Each item's type and what it says."""

    def said(item):
        return "".join(part["text"] for part in item["content"]) if "content" in item else item["name"]

    return [(item["type"], said(item)) for item in output]
