"""The options for tools and reasoning that `chat` and `submit` share, and the request fields that they set."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from ..console import CommandError
from .options import option

ToolsFile = Annotated[Path | None, option("tools", "A JSON list of tools, as OpenAI's API takes them.", metavar="FILE")]
Thinking = Annotated[
    bool | None,
    typer.Option(
        "--thinking/--no-thinking",
        help="Have the model reason before it answers, or not. By default its template decides.",
        envvar="TOWLINE_THINKING",
        show_default=False,
    ),
]
ReasoningEffort = Annotated[
    str | None, option("reasoning-effort", "Such as low or high, for a model that has levels.", metavar="LEVEL")
]


def switched_effort(thinking: bool | None, effort: str | None) -> str | None:
    """The coordinator turns `reasoning_effort` into whichever switch or levels the template has."""
    if thinking is None:
        return effort
    if not thinking:
        return "none"
    return "medium" if effort in (None, "none") else effort


def read_tools(path: Path) -> list[Any]:
    try:
        tools = json.loads(path.read_bytes())
    except OSError as error:
        raise CommandError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise CommandError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        raise CommandError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(tools, list) or not all(isinstance(tool, dict) and "function" in tool for tool in tools):
        example = '[{"type": "function", "function": {"name": ..., "parameters": ...}}]'
        raise CommandError(f"{path} must hold a list of tools, such as {example}.")
    return tools
