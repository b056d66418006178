"""Renders one sequence as a choice: its text or its message, with reasoning and calls apart, and its tokens.

A whole choice is made of the pieces that a stream would send, and the parser reads the same tokens one by one in both.
So a stream joins to the whole reply however its tokens arrive, and one that is resumed goes on as it would have.
"""

from hashlib import blake2b
from typing import Any

from msgspec import msgpack

from ...comm.messages import Ending, Token
from ..dialects.events import Call, Content, Event, Reasoning
from ..dialects.parser import ReplyParser
from .detokenizer import Detokenizer, Piece, Written
from .job import Job
from .logprobs import choice_logprobs
from .model import RegisteredModel

Json = dict[str, Any]


class ChoiceWriter:
    def __init__(self, job: Job, sequence: int, model: RegisteredModel) -> None:
        self.num_reasoning_tokens = 0  # its marks included
        self._spec = spec = job.spec
        self._name = f"{job.id}/{sequence}"
        self._metadata = model.metadata
        self._detokenizer = Detokenizer(spec, sequence, model)
        self._parser = ReplyParser(spec.reply_format) if spec.reply_format else None
        self._num_unread = spec.num_scored(sequence)  # of its prompt's tokens
        self._num_calls = 0

    def write(self, tokens: list[Token], ending: Ending | None) -> Json:
        """The fields of a chunk's choice for the sequence's next tokens, but for those that only a prompt has."""
        spec = self._spec
        generated = tokens[self._num_unread :]
        self._num_unread -= len(tokens) - len(generated)
        piece = self._detokenizer.write(tokens if spec.echo and spec.logprobs else generated, ending)
        choice: Json = {"delta": self._delta(piece)} if spec.chat else {"text": piece.text}
        withheld = []
        if spec.return_token_ids and ending and ending.withheld:  # so that each id has its logprob
            withheld = msgpack.decode(ending.withheld, type=list[Token])
        written = piece.tokens + [Written(token, b"", self._detokenizer.offset, "") for token in withheld]
        choice["logprobs"] = choice_logprobs(spec, written, self._metadata)
        choice["finish_reason"] = ending and ending.reason
        if choice["finish_reason"] == "stop" and self._num_calls:
            choice["finish_reason"] = "tool_calls"
        if ending and ending.stop is not None:
            choice["stop_reason"] = ending.stop
        if spec.return_token_ids:
            choice["token_ids"] = [token.id for token in generated + withheld]
        return choice

    def _delta(self, piece: Piece) -> Json:
        if self._parser is None:
            return {"content": piece.text}
        events = self._parse(self._parser, piece)
        delta: Json = {}
        if reasoning := "".join(event.text for event in events if isinstance(event, Reasoning)):
            delta["reasoning_content"] = reasoning
        content = "".join(event.text for event in events if isinstance(event, Content))
        calls = [self._call(event) for event in events if isinstance(event, Call)]
        # A message of calls alone has null content, which its deltas join to only if none of them has any.
        if content or not self._spec.may_call or (piece.ending and not self._num_calls):
            delta["content"] = content
        return delta | {"tool_calls": calls} if calls else delta

    def _parse(self, parser: ReplyParser, piece: Piece) -> list[Event]:
        events: list[Event] = []
        num_read = 0
        for written in piece.tokens:
            was_reasoning, id = parser.in_reasoning, written.token.id
            if written.text:
                events += parser.feed(written.text)
                num_read += len(written.text)
            elif self._is_skipped(id):
                events += parser.feed(self._metadata.token_bytes[id].decode(errors="replace"), special=True)
            self.num_reasoning_tokens += was_reasoning or parser.in_reasoning
        if piece.ending is not None:
            events += parser.feed(piece.text[num_read:])  # an unfinished character
            # A stop may stand for a call's closing mark, but does not turn a call that was only thought of into one.
            interrupts = parser.in_reasoning and piece.ending.stop is not None
            events += parser.finish(cut_off=piece.ending.reason == "length" or interrupts)
        return events

    def _is_skipped(self, id: int) -> bool:
        """Whether it is a special token that the text leaves out. One that ends the reply is no part of it."""
        spec = self._spec
        return spec.skip_special_tokens and not self._metadata.generated_bytes(id) and id not in spec.sampling.stop_ids

    def _call(self, call: Call) -> Json:
        """Its id is the same whenever the job is read, after a restart too."""
        index, self._num_calls = self._num_calls, self._num_calls + 1
        id = "call_" + blake2b(f"{self._name}/{index}".encode(), digest_size=12).hexdigest()
        function = {"name": call.name, "arguments": call.arguments}
        return {"index": index, "id": id, "type": "function", "function": function}


def joined_message(deltas: list[Json]) -> Json:
    content = "".join(delta.get("content", "") for delta in deltas)
    calls = [call for delta in deltas for call in delta.get("tool_calls", ())]
    message: Json = {"role": "assistant", "content": content or (None if calls else ""), "refusal": None}
    if reasoning := "".join(delta.get("reasoning_content", "") for delta in deltas):
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = [{key: value for key, value in call.items() if key != "index"} for call in calls]
    return message
