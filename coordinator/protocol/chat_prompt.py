"""From a chat's messages, tools and options to the ids of its prompt."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, get_args

from ...comm.messages import ModelMetadata
from ..dialects.detect import detect
from ..dialects.grammar import vocabulary_of
from ..dialects.records import ReasoningMarks
from ..errors import ApiError, bad_request
from .bodies import ChatOptions, Effort, Message, ToolCall
from .chat_forms import FormFinder
from .chat_template import QUESTION, TAG, ChatTemplate, Turn, unguessable
from .control_tokens import ChatEncoder, Render, strings_in
from .json_limits import decode_json
from .tokenizer import WindowedTokenizer

MAX_TEMPLATE_VALUES = 100_000  # that reach a template, which goes through them several times
_EFFORTS: tuple[str, ...] = get_args(Effort)
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_THINKING_SWITCHES = ("enable_thinking", "thinking")
_OWN_FIELDS = ("messages", "tools", "add_generation_prompt", "continue_final_message")
_MALFORMED = "invalid_json"  # the key under which a template that needs an object gets arguments that are none


class ChatPrompter:
    """For one template of a model. Never changes, so any thread may use it."""

    def __init__(
        self,
        template: ChatTemplate,
        metadata: ModelMetadata,
        reader: WindowedTokenizer,
        ints: list[int],
        dialect: str | None,
    ) -> None:
        """`dialect` is None if it is to be found from the template."""
        self._template = template
        self._make_encoder = partial(ChatEncoder, metadata, template, reader, ints)
        tokens = reader.tokenizer.get_added_tokens_decoder()
        added = {id: token.content for id, token in tokens.items()}
        self.detection = found = detect(template.render, added.values(), template.source, dialect)
        special = {id for id, token in tokens.items() if token.special}
        self.vocabulary = vocabulary_of(added, special, found.dialect, found.reasoning)
        self._forms = FormFinder(template, self.detection)

    def encode(self, messages: list[Message], options: ChatOptions, limit: int, max_characters: int) -> list[int]:
        variables = self._variables(options)
        turns = self._turns(messages, _num_values(variables))
        if sum(map(len, strings_in([turns, variables]))) > max_characters:
            message = f"`messages` and `tools` can hold {max_characters:,} characters at most. Shorten the chat."
            raise bad_request(message, "messages", "context_length_exceeded")
        if options.continue_final_message and (turns[-1]["role"] != "assistant" or "tool_calls" in turns[-1]):
            message = "`continue_final_message` needs a last message of role assistant, without `tool_calls`."
            raise bad_request(message, "continue_final_message")
        render: Render = self._forms.find(turns, variables).render
        if options.continue_final_message:
            marks, thought = self.detection.reasoning, self._open_thought(messages[-1])
            if marks is None or thought is None:
                render = partial(_continued, render)
            else:
                turns[-1] |= {"content": ""} | dict.fromkeys(_REASONING_KEYS, thought)
                variables = dict.fromkeys(self._switches, True) | variables
                render = partial(_continued_thought, render, marks)
        return self._encoder.encode(_in_order(turns), limit, variables, render)

    def prefill(self, message: Message) -> str:
        """The text with which the prompt ends, if the message is continued."""
        return message.text if (thought := self._open_thought(message)) is None else thought

    def _open_thought(self, message: Message) -> str | None:
        """Reasoning that has not ended: it is all that the message has, or the content opens it."""
        marks, text = self.detection.reasoning, message.text
        if marks and text.startswith(marks.open) and marks.close not in text:
            return text.removeprefix(marks.open).lstrip("\n")
        return message.thought if marks and message.thought and not text else None

    @cached_property
    def _encoder(self) -> ChatEncoder:
        return self._make_encoder()

    def _variables(self, options: ChatOptions) -> dict[str, Any]:
        given = options.chat_template_kwargs
        if name := next((name for name in given if name in _OWN_FIELDS or name in self._template.reserved), None):
            advice = " Send it as a field of the request." * (name in _OWN_FIELDS)
            raise bad_request(f"`chat_template_kwargs` cannot set `{name}`.{advice}", f"chat_template_kwargs.{name}")
        if options.continue_final_message and options.add_generation_prompt:
            message = "`continue_final_message` and `add_generation_prompt` cannot both be true."
            raise bad_request(message, "add_generation_prompt")
        variables = self._effort(options.reasoning_effort) if options.reasoning_effort else {}
        variables |= {name: value for name, value in given.items() if name in self._template.names}
        if options.continue_final_message or options.add_generation_prompt is False:
            variables["add_generation_prompt"] = False
        if options.offers_tools:
            variables["tools"] = [tool.definition for tool in options.tools]
        return variables

    def _effort(self, effort: str) -> dict[str, Any]:
        """A template that knows only some efforts gets the nearest, or of two as near, the higher."""
        variables: dict[str, Any] = dict.fromkeys(self._switches, effort != "none")
        known = [each for each in self._efforts if each != "none" or effort == "none"]
        if known and (effort != "none" or "none" in known or not variables):
            wanted = _EFFORTS.index(effort)
            variables["reasoning_effort"] = min(reversed(known), key=lambda each: abs(_EFFORTS.index(each) - wanted))
        return variables

    @cached_property
    def _efforts(self) -> list[str]:
        if "reasoning_effort" not in self._template.names:
            return []
        thinking = dict.fromkeys(self._switches, True)
        return [each for each in _EFFORTS if self._template.probe([QUESTION], thinking | {"reasoning_effort": each})]

    @cached_property
    def _switches(self) -> list[str]:
        """The variables that turn thinking on and off. A template may use such a name for something else."""
        probe = partial(self._template.probe, [QUESTION])
        return [name for name in _THINKING_SWITCHES if probe({name: True}) != probe({name: False})]

    def _turns(self, messages: list[Message], num_values: int) -> list[Turn]:
        """`num_values` counts those of the tools and variables, which share a limit with the arguments."""
        _check_values(num_values)
        turns: list[Turn] = []
        calls: dict[str, Turn] = {}  # by the client's id. Some clients use the same ids in every turn
        num_calls = 0
        for message in messages:
            turn: Turn = {"role": message.role, "content": message.text}
            if message.name:
                turn["name"] = message.name
            if message.thought:
                turn |= {key: message.thought for key in _REASONING_KEYS if self._template.reads(key)}
            for given in message.tool_calls:
                calls[given.id] = call = self._call(given, num_calls)
                turn.setdefault("tool_calls", []).append(call)
                num_calls += 1
                _check_values(num_values := num_values + _num_values(call["function"]["arguments"]))
            if message.role == "tool":
                id = message.tool_call_id or ""
                if answered := calls.get(id):
                    turn = {**turn, "name": message.name or answered["function"]["name"]}
                turn["tool_call_id"] = answered["id"] if answered else self._id(id, message.name or "", num_calls)
            turns.append(turn)
        return turns

    def _call(self, call: ToolCall, index: int) -> Turn:
        function = {"name": call.function.name, "arguments": self._arguments(call.function.arguments)}
        return {"id": self._id(call.id, call.function.name, index), "type": "function", "function": function}

    def _id(self, given: str, name: str, index: int) -> str:
        """Some templates need ids of their own form. These depend only on earlier turns, as the prefix cache needs."""
        form = self.detection.dialect and self.detection.dialect.history_id
        if not form:
            return given
        own = form.format(name=name, index=index)
        return given if own.isalnum() and given.isascii() and given.isalnum() and len(given) == len(own) else own

    def _arguments(self, given: str | dict[str, Any]) -> object:
        as_text = self.detection.arguments_as_text
        if isinstance(given, dict):
            return json.dumps(given, ensure_ascii=False) if as_text else given
        if not given.strip():
            return "{}" if as_text else {}
        if as_text:
            return given
        with suppress(ValueError, ApiError):
            if isinstance(arguments := decode_json(given.encode()), dict):
                return arguments
        return given if self._takes_text else {_MALFORMED: given}

    @cached_property
    def _takes_text(self) -> bool:
        """Whether the template, which takes a call's arguments as an object, also writes a string as it is."""
        text = f'{{"{TAG.format(0)}'
        call = {"id": self._id("", "probe", 0), "type": "function", "function": {"name": "probe", "arguments": text}}
        return text in self._template.probe([QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}])


def _continued(render: Render, turns: list[Turn], variables: Mapping[str, Any], originals: Mapping[str, str]) -> str:
    if (text := _up_to_end(("content",), turns, lambda turns: render(turns, variables, originals))) is None:
        message = "The model's chat template leaves out the end of the last message, so it cannot be continued."
        raise bad_request(message, "continue_final_message")
    return text


def _continued_thought(
    render: Render, marks: ReasoningMarks, turns: list[Turn], variables: Mapping[str, Any], originals: Mapping[str, str]
) -> str:
    """Where a template writes no earlier reasoning, it goes where the model would have written it."""
    if text := _up_to_end(_REASONING_KEYS, turns, lambda turns: render(turns, variables, originals)):
        return text
    text = render(turns[:-1], {**variables, "add_generation_prompt": True}, originals)
    opening = "" if text.rstrip().endswith(marks.open) else marks.open + "\n" * (not marks.channels)
    return f"{text}{opening}{turns[-1][_REASONING_KEYS[0]]}"


def _up_to_end(keys: tuple[str, ...], turns: list[Turn], render: Callable[[list[Turn]], str]) -> str | None:
    """The text up to the end of a field of the last message. As in `transformers`, a template may trim it."""
    end = unguessable()
    text = render([*turns[:-1], turns[-1] | {key: f"{turns[-1][key]}{end} " for key in keys}])
    before, found, after = text.rpartition(end)
    return None if not found else before if after.startswith(" ") else before.rstrip()


def _in_order(turns: list[Turn]) -> list[Turn]:
    """Results in the order of their calls. Most templates show no ids, so a model has only the order to go by."""
    places: dict[str, int] = {}
    keys: list[tuple[int, int]] = []
    start = 0
    for index, turn in enumerate(turns):
        if turn["role"] == "tool":
            keys.append((start, places.get(turn["tool_call_id"], len(places))))
        else:
            start, places = index, {call["id"]: place for place, call in enumerate(turn.get("tool_calls", ()))}
            keys.append((start, -1))
    return [turns[index] for index in sorted(range(len(turns)), key=keys.__getitem__)]


def _num_values(value: object) -> int:
    """It stops soon after the limit."""
    found = [value]
    for each in found:
        if len(found) > MAX_TEMPLATE_VALUES:
            break
        if isinstance(each, dict | list):
            found += each.values() if isinstance(each, dict) else each
    return len(found)


def _check_values(count: int) -> None:
    if count > MAX_TEMPLATE_VALUES:
        what = "`tools`, `chat_template_kwargs` and the arguments of calls"
        raise bad_request(
            f"{what} can hold {MAX_TEMPLATE_VALUES:,} JSON values in all, at most.", code="json_too_large"
        )
