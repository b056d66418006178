"""Renders a model's chat template in a Jinja sandbox that matches `transformers`' and bounds the work done."""

import json
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from ..errors import ApiError, bad_request
from .tokenizer import TooManyTokensError

Turn = dict[str, Any]  # a message, as a template takes it

MAX_OPERATIONS = 500_000  # loop passes and item look-ups in one rendering; some templates are quadratic in the messages
TAG = "8041793{:07}"  # stands for a part of a chat, to see whether a template shows it; digits survive any filter
TAGS = re.compile(r"8041793(\d{7})")
QUESTION = {"role": "user", "content": "A question."}  # for chats of our own
_SPECIAL_TOKENS = [f"{kind}_token" for kind in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_NOT_ASCII = re.compile(r"[^\0-~]")


class TooManyOperationsError(Exception):
    """The template was stopped after `MAX_OPERATIONS`."""


class ChatTemplate:
    """Never changes, so any thread may use it."""

    def __init__(self, source: str, special_tokens: dict[str, str], max_length: int) -> None:
        self.source = source
        self._special_tokens = special_tokens
        self._max_length = max_length
        sandbox = _Sandbox()
        try:
            tree = sandbox.parse(source)
            # The strings that it can compare with or look up, and those that it writes literally.
            self.constants = {node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)}
            self.names = {node.name for node in tree.find_all(nodes.Name)}
            self.names |= {node.attr for node in tree.find_all(nodes.Getattr)}
            self.texts = {node.data for node in tree.find_all(nodes.TemplateData)}
            _Rewriter().visit(tree)
            tree.set_environment(sandbox)
            self.reserved = {"messages", *sandbox.globals, *special_tokens, *_SPECIAL_TOKENS}  # not a user's to set
            self._template = sandbox.from_string(tree)
        except TemplateError as error:
            raise bad_request(f"The model's chat template cannot be read: {error}", "messages") from error
        # Templates that were written for images too may skip a content that is a plain string.
        self._needs_parts = self._thinks_in_parts = False
        self._needs_parts = not self._shows(TAG.format(0)) and self._shows([{"type": "text", "text": TAG.format(0)}])
        # Some take reasoning only as a part of the content.
        thought = {"role": "assistant", "content": "An answer.", "thinking": TAG.format(0)}
        if "thinking" in self.constants and not _is_shown(self.probe([QUESTION, thought])):
            self._thinks_in_parts = True
            self._thinks_in_parts = _is_shown(self.probe([QUESTION, thought]))

    def render(self, turns: list[Turn], variables: Mapping[str, Any] = {}, originals: Mapping[str, str] = {}) -> str:
        """`originals` gives, for each placeholder character in the input, the character that it replaces."""
        defaults = {"tools": None, "documents": None, "add_generation_prompt": True}
        turns = list(map(self._in_parts, turns))
        token = _rendering.set(_Rendering(originals))
        pieces: list[str] = []
        length = 0
        try:
            for piece in self._template.generate({**defaults, **self._special_tokens, **variables, "messages": turns}):
                pieces.append(piece)
                length += len(piece)
                if length > self._max_length:
                    break
        except TooManyOperationsError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            reason = str(error)[:500]
            raise bad_request(f"The model's chat template does not take these messages: {reason}", "messages") from None
        finally:
            _rendering.reset(token)
        if length > self._max_length:
            raise TooManyTokensError
        return "".join(pieces)

    def reads(self, name: str) -> bool:
        """Whether it may look at a variable or a field of that name."""
        return name in self.names or name in self.constants

    def probe(self, turns: list[Turn], variables: Mapping[str, Any] = {}) -> str:
        """The text of a chat of our own, or nothing if the template does not take it."""
        with suppress(ApiError, TooManyTokensError, TooManyOperationsError):
            return self.render(turns, variables)
        return ""

    def _shows(self, content: object) -> bool:
        return _is_shown(self.probe([{"role": "user", "content": content}]))

    def _in_parts(self, turn: Turn) -> Turn:
        thinks = self._thinks_in_parts and "thinking" in turn
        if not thinks and not self._needs_parts:
            return turn
        thought = [{"type": "thinking", "thinking": turn["thinking"]}] if thinks else []
        return turn | {"content": [*thought, {"type": "text", "text": turn["content"]}]}


def unguessable() -> str:
    """Digits that mark a place in the rendered text. Unlike a tag, they can stand among users' text."""
    return f"{secrets.randbelow(10**30):030}"


def _is_shown(text: str) -> bool:
    """Whether it has the first tag as text, and not in a list of parts as Python or JSON would print it."""
    return TAG.format(0) in text and not any(f"{quote}{TAG.format(0)}{quote}" in text for quote in "'\"")


@dataclass
class _Rendering:
    originals: Mapping[str, str]
    num_operations: int = 0


_rendering: ContextVar[_Rendering] = ContextVar("rendering")


class _Rewriter(NodeTransformer):
    """Counts the passes of loops, ends loops that would idle, and marks a template's own lists."""

    def visit_For(self, loop: nodes.For) -> nodes.Node:
        self.generic_visit(loop)
        loop.iter = _filtered(loop.iter, "_counted")
        match loop:
            case nodes.For(target=nodes.Name(name=item), body=[nodes.If() as guard], else_=[], test=None):
                _break_when_idle(guard, item)
        return loop

    def visit_List(self, node: nodes.List) -> nodes.Node:
        return self.generic_visit(node) if node.items else _filtered(node, "_own")


def _break_when_idle(guard: nodes.If, item: str) -> None:
    """Plain Jinja has no `break`, so a search for the next message sets a flag and idles through the rest of the chat.

    `guard` is a loop's whole body. If it tests only a flag and then does nothing, so would every later pass.
    """
    match guard.test.node if isinstance(guard.test, nodes.Not) else guard.test:
        case nodes.Getattr(node=nodes.Name(name=name)) if name not in (item, "loop"):
            if not guard.body:
                guard.body = [nodes.Break(lineno=guard.lineno)]
            elif not guard.elif_ and not guard.else_:
                guard.else_ = [nodes.Break(lineno=guard.lineno)]


def _filtered(node: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class _OwnList(list[Any]):
    """A list that a template made. Those written for llama.cpp use one as a queue, which `transformers` refuses."""


class _Sandbox(ImmutableSandboxedEnvironment):
    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
        self.filters["tojson"] = _to_json  # Jinja's own escapes for HTML
        self.filters["_counted"] = _counted
        self.filters["_own"] = _OwnList
        self.globals["raise_exception"] = _raise
        self.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)

    def getitem(self, obj: Any, argument: Any) -> Any:
        _count_operation()  # filters such as `selectattr` loop through here
        return super().getitem(obj, argument)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        return (type(obj) is _OwnList and attr in ("append", "pop")) or super().is_safe_attribute(obj, attr, value)


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training, and means nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _count_operation() -> None:
    # Jinja also evaluates constant expressions as it compiles, outside any rendering.
    if rendering := _rendering.get(None):
        rendering.num_operations += 1
        if rendering.num_operations > MAX_OPERATIONS:
            raise TooManyOperationsError


def _counted(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _count_operation()
        yield item


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    rendering = _rendering.get(None)
    originals = rendering.originals if rendering and ensure_ascii else {}

    def escape(match: re.Match[str]) -> str:
        original = originals.get(match[0], match[0])
        return json.dumps(original)[1:-1] if _NOT_ASCII.match(original) else match[0]

    options = {"indent": indent, "separators": separators, "sort_keys": sort_keys}
    text = json.dumps(value, ensure_ascii=ensure_ascii and not originals, **options)
    # A placeholder is escaped only if its original would be.
    return _NOT_ASCII.sub(escape, text) if originals else text


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)
