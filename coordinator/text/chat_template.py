"""A model's chat template, in a sandbox that offers what `transformers` offers templates."""

import json
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ..errors import bad_request
from .bodies import Message


def render_chat(template: str, messages: list[Message], special_tokens: dict[str, str]) -> str:
    # OpenAI renamed "system" to "developer". Most templates know only the old name.
    roles = {} if "developer" in template else {"developer": "system"}
    turns = [
        {"role": roles.get(turn.role, turn.role), "content": turn.text} | ({"name": turn.name} if turn.name else {})
        for turn in messages
    ]
    try:
        return _compile(template).render(
            messages=turns, tools=None, documents=None, add_generation_prompt=True, **special_tokens
        )
    except (TemplateError, TypeError, ValueError) as error:
        raise bad_request(f"The model's chat template does not take these messages: {error}", "messages") from error


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training, and means nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


@lru_cache(maxsize=32)
def _compile(template: str) -> Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
    )
    sandbox.filters["tojson"] = _to_json  # Jinja's own escapes for HTML
    sandbox.globals["raise_exception"] = _raise
    sandbox.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return sandbox.from_string(template)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)
