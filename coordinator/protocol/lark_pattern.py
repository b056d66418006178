"""Writes a custom tool's Lark grammar as a regular expression, which it is if no rule contains itself.

llguidance reads Lark, but a model writes a tool's input as a string in its dialect, mostly with JSON's escapes.
Only a schema's `pattern` applies inside such a string.
"""

import json
import re

MAX_CHARACTERS = 64 << 10  # of the grammar, and of all its rules when they are written out
_MAX_DEPTH = 64

_STRING = r'"(?:\\.|[^"\\\n])*"'
_TOKEN = re.compile(
    r"(?P<skip>\s+|//.*|#.*|->[ \t]*[a-z_]\w*)"  # an alias only names a node of the parse tree
    r"|%import[ \t]+common(?P<imports>\.\w+|[ \t]*\([\w, ]+\))"
    r"|(?P<head>(?<!\S)[?!]?\w[\w-]*[ \t]*:)"
    rf"|(?P<first>{_STRING})[ \t]*\.\.[ \t]*(?P<last>{_STRING})"
    rf"|(?P<text>{_STRING})(?P<any_case>i\b)?"
    r"|/(?P<regex>(?:\\.|[^/\\\n])+)/(?P<flags>[ims]*)"
    r"|~[ \t]*(?P<counts>\d+(?:\.\.\d+)?)"
    r"|(?P<operator>[()\[\]|?*+]|\{\d+(?:,\d*)?\})"
    r"|(?P<name>\w+(?:-\w+)*)"
    r"|(?P<other>.+)"
)
_BRACKETS = {"(": "(?:", "[": "(?:", "]": ")?"}

_EXPONENT = "[eE][+-]?[0-9]+"
_DECIMAL = r"[0-9]+\.[0-9]*|\.[0-9]+"
_FLOAT = f"[0-9]+{_EXPONENT}|(?:{_DECIMAL})(?:{_EXPONENT})?"
_COMMON = {
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "DECIMAL": _DECIMAL,
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?(?:{_FLOAT})",
    "NUMBER": f"[0-9]+|{_FLOAT}",
    "SIGNED_NUMBER": f"[+-]?(?:[0-9]+|{_FLOAT})",
    "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[A-Za-z]",
    "WORD": "[A-Za-z]+",
    "CNAME": "[A-Za-z_][A-Za-z0-9_]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
}


def lark_pattern(grammar: str) -> str:
    """Without anchors. Raises `ValueError` with the reason if there is none."""
    if len(grammar) > MAX_CHARACTERS:
        raise ValueError(f"it has over {MAX_CHARACTERS:,} characters")
    rules, written = _read(grammar)
    room = MAX_CHARACTERS

    def write(name: str, within: tuple[str, ...]) -> str:
        nonlocal room
        if name in within:
            raise ValueError(f"the rule {name[:60]!r} contains itself. Use `*` or `+` in place of recursion")
        if len(within) > _MAX_DEPTH:
            raise ValueError(f"its rules are nested over {_MAX_DEPTH} deep")
        if name not in written:
            if name not in rules:
                raise ValueError(f"{name[:60]!r} is not defined")
            pieces = []
            for token in rules[name]:
                pieces.append(f"(?:{write(token['name'], (*within, name))})" if token["name"] else _piece(token))
                if (room := room - len(pieces[-1])) < 0:
                    raise ValueError("it is too large when its rules are written out")
            written[name] = "".join(pieces)
        return written[name]

    return write("start", ())


def _read(grammar: str) -> tuple[dict[str, list[re.Match[str]]], dict[str, str]]:
    """Each rule's tokens, and the patterns of the imported terminals."""
    rules: dict[str, list[re.Match[str]]] = {}
    imported: dict[str, str] = {}
    body: list[re.Match[str]] | None = None
    for token in _TOKEN.finditer(grammar):
        if token["skip"]:
            continue
        if token["imports"]:
            imported |= {name: _COMMON[name] for name in re.findall(r"\w+", token["imports"]) if name in _COMMON}
        elif token["head"] and (name := token["head"].strip("?!: \t")) not in rules:
            body = rules[name] = []
        elif body is not None and not (token["head"] or token["other"]):
            body.append(token)
        else:
            raise ValueError(f"{token[0][:60]!r} is not supported")
    return rules, imported


def _piece(token: re.Match[str]) -> str:
    if token["operator"]:
        return _BRACKETS.get(token["operator"], token["operator"])
    if token["counts"]:
        return f"{{{token['counts'].replace('..', ',')}}}"
    if token["regex"]:
        return f"(?{token['flags']}:{token['regex']})"
    if token["first"]:
        return f"[{_escaped(token['first'])}-{_escaped(token['last'])}]"
    return f"(?{'i' * bool(token['any_case'])}:{_escaped(token['text'])})"


def _escaped(literal: str) -> str:
    try:
        text = json.loads(literal, strict=False)
        text.encode()  # half a surrogate pair cannot be stored
    except ValueError:
        raise ValueError(f"{literal[:60]} has an escape that is not supported") from None
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text)
