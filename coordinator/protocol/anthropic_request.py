"""Translates a request of Anthropic's Messages API to a chat request."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby

import msgspec

from ..errors import bad_request
from .anthropic_bodies import (
    Block,
    CountTokensBody,
    CustomTool,
    InputMessage,
    MessagesBody,
    TextBlock,
    ThinkingBlock,
    ToolResultBlock,
    ToolUseBlock,
)
from .translation import Json, tool_call, with_own_names

# Claude Code's first system block. It differs between requests, so in a prompt it would defeat the prefix cache.
_ATTRIBUTION = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_MEDIUM_BUDGET, _HIGH_BUDGET = 4096, 16384
_FIELDS = {  # of chat, and what they are called here
    "stop": "stop_sequences",
    "response_format.json_schema.schema": "output_config.format.schema",
    "response_format.json_schema": "output_config.format",
    "response_format": "output_config.format",
    "reasoning_effort": "output_config.effort",
    "parallel_tool_calls": "tool_choice.disable_parallel_tool_use",
    "tool_choice.function.name": "tool_choice.name",
    "continue_final_message": "messages",
}
_BLOCKS_OF = {
    "system": (TextBlock,),
    "user": (TextBlock, ToolResultBlock),
    "assistant": (TextBlock, ThinkingBlock, ToolUseBlock),
}


class Translation:
    """`chat` is the chat request, as JSON. `in_own_words` renames the fields in its errors, and may outlive it."""

    def __init__(self, body: CountTokensBody) -> None:
        if isinstance(body, MessagesBody) and body.thread is not None:
            # On this code, the `anthropic` package's tool runner does without one.
            message = "`thread` is not supported. Send the whole conversation each time."
            raise bad_request(message, "thread", "thread_unsupported_request")
        turns = _turns(body)
        self.in_own_words = partial(with_own_names, partial(_own_name, [source for source, _ in turns]))
        self.chat: Json = {"model": body.model, "messages": [turn for _, turn in turns]}
        self.chat |= _tools(body) | _reasoning(body)
        if turns[-1][1]["role"] == "assistant":
            self.chat |= {"continue_final_message": True, "add_generation_prompt": False}
        if wanted := body.output_config.format or body.output_format:
            schema = {"name": "output", "schema": wanted.definition}
            self.chat["response_format"] = {"type": "json_schema", "json_schema": schema}
        if isinstance(body, MessagesBody):
            self.chat |= body.model_dump(include={"max_tokens", "temperature", "top_p", "top_k"}, exclude_none=True)
            self.chat |= {"stop": body.stop_sequences, "stream": body.stream, "clamp_max_tokens": True}


def _own_name(sources: list[str], field: str) -> str:
    if (turn := re.match(r"messages\.(\d{1,9})\b", field)) and int(turn[1]) < len(sources):
        return sources[int(turn[1])]
    if tool := re.match(r"(tools\.\d+)\.function(\.parameters)?", field):
        return tool[1] + (".input_schema" if tool[2] else "") + field[tool.end() :]
    theirs = next((name for name in _FIELDS if f"{field}.".startswith(f"{name}.")), None)
    return field if theirs is None else _FIELDS[theirs] + field.removeprefix(theirs)


def _tools(body: CountTokensBody) -> Json:
    fields: Json = {"tools": [{"type": "function", "function": _function(tool)} for tool in body.tools]}
    choice = body.tool_choice
    if choice is None:
        return fields
    if (choice.type == "tool") != (choice.name is not None):
        raise bad_request('`tool_choice.name` is needed with the type "tool", and with no other.', "tool_choice.name")
    named = {"type": "function", "function": {"name": choice.name}}
    fields["tool_choice"] = {"any": "required", "tool": named}.get(choice.type, choice.type)
    return fields | {"parallel_tool_calls": not choice.disable_parallel_tool_use}


def _function(tool: CustomTool) -> Json:
    examples = [f"Example input: {msgspec.json.encode(example).decode()}" for example in tool.input_examples]
    description = "\n".join(filter(None, [tool.description, *examples]))
    function = {"name": tool.name, "description": description, "parameters": tool.input_schema}
    return function | {"strict": True} if tool.strict else function


def _reasoning(body: CountTokensBody) -> Json:
    if body.thinking and body.thinking.type == "disabled":
        return {"reasoning_effort": "none"}
    configs = [body.output_config, *(message.output_config for message in body.messages)]
    effort = next((config.effort for config in reversed(configs) if config.effort), None)
    if effort or not body.thinking:
        return {"reasoning_effort": effort}
    # Any effort switches thinking on, and is the nearest thing to a budget that templates take.
    budget = body.thinking.budget_tokens or _MEDIUM_BUDGET
    return {"reasoning_effort": "low" if budget < _MEDIUM_BUDGET else "medium" if budget < _HIGH_BUDGET else "high"}


def _turns(body: CountTokensBody) -> list[tuple[str, Json]]:
    """The chat's messages, each with the name of the field that it began in."""
    drafts: list[_Draft] = []
    if system := [text for block in body.system if (text := _ATTRIBUTION.sub("", block.text))]:
        drafts.append(_Draft("system", "system", system))
    called: set[str] = set()
    for role, run in groupby(_blocks(body.messages), key=lambda item: item[0]):
        blocks = [(place, block) for _, place, block in run]
        if role == "assistant":
            drafts.append(_assistant(blocks))
            called = {call["id"] for call in drafts[-1].calls}
            continue
        # Templates want results straight after their calls.
        for place, block in sorted(blocks, key=lambda item: isinstance(item[1], TextBlock)):
            if isinstance(block, ToolResultBlock):
                drafts.append(_result(place, block, called))
            elif isinstance(block, TextBlock):
                _add_text(drafts, role, place, block.text)
    if drafts and drafts[-1].calls:
        raise bad_request(f"`{drafts[-1].source}` calls a tool, so a `tool_result` must follow it.", "messages")
    if drafts and drafts[-1].role == "assistant" and not any(drafts[-1].texts + drafts[-1].thoughts):
        drafts.pop()  # an empty prefill
    if all(draft.role == "system" for draft in drafts):
        raise bad_request("`messages` must hold a message of the user's, with some content.", "messages")
    kept = min((edit.keep.value for edit in body.context_management.edits if edit.keep), default=len(drafts))
    _clear_thinking(drafts, kept)
    return [(draft.source, draft.turn()) for draft in drafts]


class _Draft(msgspec.Struct):
    """A chat message, while its blocks are collected."""

    source: str
    role: str
    texts: list[str] = []
    thoughts: list[str] = []
    calls: list[Json] = []
    call_id: str = ""

    def turn(self) -> Json:
        # A reply's text may be cut into blocks anywhere.
        content = ("" if self.role == "assistant" else "\n").join(self.texts)
        others = {"reasoning_content": "".join(self.thoughts), "tool_calls": self.calls, "tool_call_id": self.call_id}
        return {"role": self.role, "content": content} | {key: value for key, value in others.items() if value}


def _blocks(messages: Sequence[InputMessage]) -> Iterator[tuple[str, str, Block]]:
    """Each block that the model is to see, with its role and its place in the request."""
    last_user = max((index for index, message in enumerate(messages) if message.role == "user"), default=0)
    for index, message in enumerate(messages):
        if message.clear_at != "never" and message.role != "system":
            raise bad_request(f"`messages.{index}.clear_at` is only for a system message.", "messages")
        if not message.content and message.role == "user":
            raise bad_request(f"`messages.{index}.content` is required, and cannot be an empty list.", "messages")
        if message.clear_at == "next_user_message" and index < last_user:
            continue
        for number, block in enumerate(message.content):
            place = f"messages.{index}.content.{number}"
            if not isinstance(block, _BLOCKS_OF[message.role]):
                raise bad_request(f"`{place}` is a {block.type} block, which the role {message.role} cannot send.")
            yield message.role, place, block


def _assistant(blocks: list[tuple[str, Block]]) -> _Draft:
    draft = _Draft(_message_of(blocks[0][0]), "assistant")
    for _, block in blocks:
        if isinstance(block, TextBlock):
            draft.texts.append(block.text)
        elif isinstance(block, ThinkingBlock):
            draft.thoughts.append(block.thinking or block.decoded)
        elif isinstance(block, ToolUseBlock):
            draft.calls.append(tool_call(block.id, block.name, block.input))
    return draft


def _result(place: str, block: ToolResultBlock, called: set[str]) -> _Draft:
    if block.tool_use_id not in called:
        raise bad_request(f"`{place}.tool_use_id` names no `tool_use` block of the assistant's message before it.")
    text = "\n".join(part.text for part in block.content)
    failed = block.is_error or block.status == "failed"  # templates have no field for it
    return _Draft(place, "tool", [f"Error: {text}" if failed else text], call_id=block.tool_use_id)


def _add_text(drafts: list[_Draft], role: str, place: str, text: str) -> None:
    """A system message among the turns joins the turn before it.

    Many templates refuse it where it stands, and at the start it would defeat the prefix cache. Nor can it be a
    user's turn after a tool's result, since templates would then drop the thinking that led to the call.
    """
    last = drafts[-1].role if drafts else "system"
    if role == "system" and last != "system":
        role, text = "tool" if last == "tool" else "user", f"<system-reminder>\n{text}\n</system-reminder>"
    if not drafts or last != role:
        drafts.append(_Draft(_message_of(place), role))
    drafts[-1].texts.append(text)


def _clear_thinking(drafts: list[_Draft], num_kept: int) -> None:
    """Keeps that of the last turns. The assistant's turn lasts through its calls, until the user speaks."""
    turns = groupby(drafts, key=lambda draft: draft.role == "user")
    thinking = [found for _, turn in turns if (found := [draft for draft in turn if draft.thoughts])]
    for turn in thinking[:-num_kept]:
        for draft in turn:
            draft.thoughts = []


def _message_of(place: str) -> str:
    return place.partition(".content")[0]
