"""`towline chat` at a keyboard or in a pipe: reading messages, and printing replies."""

import io
import sys
from contextlib import closing, suppress

import typer

from ...client import TowlineError
from ..console import INTERRUPTED, CommandError, unwind_on_signals
from ..display.plain import many_lines, note
from .conversation import ContextFull, Conversation, Remark

_NEW = "/new"
_PROMPT = ">>> "


def talk(conversation: Conversation) -> None:
    if sys.stdin is None:
        raise CommandError("Standard input is closed. Type the messages at a terminal, or pipe them in.")
    unwind_on_signals()  # so that the job under way is cancelled
    if sys.stdin.isatty():
        _at_keyboard(conversation)
    else:
        _in_pipe(conversation)


def tell_outage(error: TowlineError) -> None:
    if sys.stderr.isatty():  # a reply may be in the middle of a line
        print(file=sys.stderr)
    note(f"{error} Trying again.")


def _at_keyboard(conversation: Conversation) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401  # gives `input` editing and history
    note(f"Talking to {conversation.model}.")
    note(f"Ctrl-C stops a reply, {_NEW} starts afresh, and Ctrl-D leaves.")
    while (line := _ask()) is not None:
        try:
            _take(conversation, line)
        except KeyboardInterrupt:
            note("Stopped.")
        except ContextFull as error:
            note(f"{error} Send a shorter message, or {_NEW} to start afresh.")
        except TowlineError as error:
            note(f"Error: {error}")


def _ask() -> str | None:
    """None at the end of input."""
    print(file=sys.stderr)
    try:
        if sys.stdout.isatty():
            return input(_PROMPT)
        print(_PROMPT, end="", file=sys.stderr, flush=True)  # `input` would put it among the replies
        return input()
    except KeyboardInterrupt:
        note("  (Ctrl-D leaves)")
        return ""
    except UnicodeDecodeError as error:
        note(f"That line is not {error.encoding}. Type it again.")
        return ""
    except EOFError:
        print(file=sys.stderr)
        return None


def _in_pipe(conversation: Conversation) -> None:
    try:
        for line in io.TextIOWrapper(sys.stdin.buffer, encoding="utf-8-sig"):
            _take(conversation, line.removesuffix("\n"))
    except UnicodeDecodeError:
        raise CommandError("The input is not UTF-8. Save it as UTF-8, with one message on each line.") from None
    except ContextFull as error:
        raise CommandError(f"{error} Shorten the messages, or start afresh with a line that says {_NEW}.") from error
    except KeyboardInterrupt:
        raise typer.Exit(INTERRUPTED) from None


def _take(conversation: Conversation, line: str) -> None:
    if line.strip() == _NEW:
        conversation.forget()
    elif line.strip():
        _print_reply(conversation, line)


def _print_reply(conversation: Conversation, message: str) -> None:
    """Control characters are spelt out even in a pipe, which may well end at a terminal."""
    begun = False  # a line that has yet to be ended
    try:
        with closing(conversation.answer(message)) as reply:
            for piece in reply:
                if not isinstance(piece, Remark):
                    begun = True
                    print(many_lines(piece), end="", flush=True)
                    continue
                if begun and sys.stdout.isatty():
                    begun = False
                    print(flush=True)
                note(piece.text)
    finally:
        if begun:
            print(flush=True)
