"""Text from users, models and workers, made safe to show: a terminal would obey its control characters."""

import re
import sys

# Control characters but for tab and newline, line separators, marks that reorder text, and lone surrogates.
_UNSAFE = r"\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff"


def one_line(text: str) -> str:
    return re.sub(rf"[\t\n{_UNSAFE}]", _spell, text)


def many_lines(text: str) -> str:
    return re.sub(f"[{_UNSAFE}]", _spell, text.replace("\r\n", "\n"))


def note(message: str) -> None:
    """A remark for the user that is no part of a command's output."""
    print(one_line(message), file=sys.stderr, flush=True)


def _spell(match: re.Match[str]) -> str:
    return match[0].encode("unicode_escape").decode()
