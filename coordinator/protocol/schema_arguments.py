"""Writes the grammar of a tool's arguments in a dialect whose syntax is not JSON."""

import json
import re
from collections.abc import Iterator
from typing import Any

from llguidance import regex_to_lark

from ..dialects.grammar import ANY, Lark, Verbatim, literal
from ..dialects.literals import load
from ..dialects.records import GEMMA_QUOTE, Syntax, Tags
from ..dialects.render import write_key, write_literal
from .schema_lark import REGEX_PART, LarkWriter, members_of, no_value
from .schema_rewrite import KEYWORDS_OF, Node, Schema, nothing, type_of

_ADVICE = "This model does not write its arguments in JSON. Simplify the schema, or leave out `strict`."
_SET_SIZE = 64  # the bits of a Lark rule's parameter
_TAG_KEY = re.compile(r'[^<>"\n\s](?:[^<>"\n]*[^<>"\n\s])?')
_ANY_KEY = "/[A-Za-z_][A-Za-z0-9_]*/"
# What a raw value starts with if the parser may read it as another type than a string.
_READ_AS = {"integer": r"[-+.0-9]", "number": r"[-+.0-9]", "array": r"[\[(]", "object": r"\{", "boolean": "[tTfF]"}

_DATE = (
    "(?:19|20)[0-9]{2}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
    "|(?:(?:19|20)(?:0[48]|[2468][048]|[13579][26])|2000)-02-29"
)
_TIME = r"(?:[01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](?:\.[0-9]{1,9})?(?:Z|[+-](?:[01][0-9]|2[0-3]):[0-5][0-9])"
_LABEL = "[A-Za-z0-9](?:[A-Za-z0-9-]{0,28}[A-Za-z0-9])?"
_HOST = rf"{_LABEL}(?:\.{_LABEL}){{0,7}}"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HEX = "[0-9a-fA-F]"
_GROUPS = f"(?:{_HEX}{{1,4}}(?::{_HEX}{{1,4}}){{0,%d}})?"
_URI_PART = f"(?:[A-Za-z0-9._~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})*"
_CLOCK = "T(?:[0-9]+H(?:[0-9]+M(?:[0-9]+S)?)?|[0-9]+M(?:[0-9]+S)?|[0-9]+S)"
# The usual forms of each, as llguidance has its own only for JSON strings.
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"(?:{_DATE})T{_TIME}",
    "duration": f"P(?:(?:[0-9]+Y(?:[0-9]+M(?:[0-9]+D)?)?|[0-9]+M(?:[0-9]+D)?|[0-9]+D)(?:{_CLOCK})?|{_CLOCK}|[0-9]+W)",
    "email": rf"[A-Za-z0-9_+-]+(?:\.[A-Za-z0-9_+-]+)*@{_LABEL}\.{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_OCTET}(?:\.{_OCTET}){{3}}",
    "ipv6": f"{_HEX}{{1,4}}(?::{_HEX}{{1,4}}){{7}}|{_GROUPS % 3}::{_GROUPS % 2}|{_GROUPS % 0}::{_GROUPS % 5}",
    "uuid": f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": f"[A-Za-z][A-Za-z0-9+.-]*://{_HOST}(?::[0-9]{{1,4}})?(?:[/?]{_URI_PART})?(?:#{_URI_PART})?",
}


def arguments_of(schema: Schema, lark: Lark, syntax: Syntax | Tags) -> str:
    if syntax is Syntax.JSON:
        return LarkWriter(schema, lark).write(schema.root)
    objects = [case for case in _cases(schema, schema.root) if case["type"] == "object"]
    if not objects:
        raise no_value(schema.root)
    writer = _TagWriter(schema, lark, syntax) if isinstance(syntax, Tags) else _LiteralWriter(schema, lark, syntax)
    return lark.either(map(writer.arguments, objects))


class _LiteralWriter(LarkWriter):
    """Python's syntax or Gemma's. Only what it shares with JSON is left to llguidance."""

    advice = _ADVICE

    def __init__(self, schema: Schema, lark: Lark, syntax: Syntax) -> None:
        super().__init__(schema, lark)
        self._syntax = syntax
        self._is_gemma = syntax is Syntax.GEMMA
        self._anything = ""
        if self._is_gemma:
            self.comma, self.colon = '","', '":"'

    def arguments(self, node: Node) -> str:
        if self._is_gemma:
            return self.write(node)
        self.only(node, "type", "properties", "additionalProperties", "required")
        terms = self.members(node, lambda name: literal(write_key(name)), _ANY_KEY, '"="', '")"')
        return self._complete(f'"(" {terms}')

    def value(self, node: Node) -> str:
        if not node:  # it is recursive
            if not self._anything:
                self._anything = self._lark.name()
                self._lark.define(self._anything, " | ".join(map(self._case, _cases(self._schema, node))))
            return self._anything
        if list(node) == ["$ref"]:
            return self._reference(node["$ref"])
        if not (cases := list(_cases(self._schema, node))):
            raise no_value(node)
        return self._lark.either(map(self._case, cases))

    def _case(self, node: Node) -> str:
        kind = node["type"]
        values = node.get("enum", {"null": [None], "boolean": [True, False]}.get(kind))
        if values is not None:
            return self._lark.either(map(self._constant, values))
        if kind == "array":
            return self._array(node)
        if kind == "object":
            return self._object(node)
        if kind == "string" and self._is_gemma:
            return f"{self._lark.fixed(GEMMA_QUOTE)} {_raw(self._lark, _patterns(node), GEMMA_QUOTE)}"
        return LarkWriter(self._schema, self._lark).write(node)

    def _constant(self, value: Any) -> str:
        if isinstance(value, str) and self._is_gemma and GEMMA_QUOTE not in value:
            return self._lark.fixed(GEMMA_QUOTE, Verbatim(value), GEMMA_QUOTE)
        text = write_literal(load(json.dumps(value)), self._syntax)
        return literal(text) if isinstance(value, str) else self._lark.fixed(text)

    def _object(self, node: Node) -> str:
        if not self._is_gemma:
            return super()._object(node)
        self.only(node, "type", "properties", "additionalProperties", "required")
        # Its templates sort the keys, in a tool's schema and in a call.
        listed = sorted(node.get("properties", {}).items(), key=lambda item: item[0].lower())
        node = Node(node.pointer, node | {"properties": dict(listed)})
        return '"{" ' + self.members(node, lambda name: literal(write_key(name)), _ANY_KEY, self.colon, '"}"')


class _TagWriter:
    """Arguments come in any order, each once at most."""

    def __init__(self, schema: Schema, lark: Lark, tags: Tags) -> None:
        self._schema, self._lark, self._tags = schema, lark, tags
        self._json = LarkWriter(schema, lark)
        self._states_types = "{" in tags.middle

    def arguments(self, node: Node) -> str:
        if keyword := next(iter(node.keys() - {"type", "properties", "additionalProperties", "required"}), ""):
            raise node.cannot_enforce(keyword, _ADVICE)
        properties, required, other = members_of(node)
        if not properties:
            return "" if other == nothing(node.pointer) else f"{self._argument(None, other)}*"
        optional = [name for name, value in properties.items() if name not in required and value != nothing("")]
        names = [*dict.fromkeys(required), *optional]
        terms = [self._argument(name, properties[name]) for name in names]
        num_required = len(names) - len(optional)
        starts = range(0, len(terms), _SET_SIZE)
        return " ".join(self._in_any_order(terms[at : at + _SET_SIZE], num_required - at) for at in starts)

    def _in_any_order(self, terms: list[str], num_required: int) -> str:
        name = self._lark.name()
        options = [f"{term} {name}::set_bit({bit}) %if bit_clear({bit})" for bit, term in enumerate(terms)]
        end = f'"" %if is_ones([0:{min(num_required, len(terms))}])' if num_required > 0 else '""'
        self._lark.define(f"{name}::_", " | ".join([end, *options]))
        return f"{name}::0x0"

    def _argument(self, name: str | None, node: Node) -> str:
        lark, tags = self._lark, self._tags
        if name is not None and not (tags.escapes_keys and "\n" not in name) and not _TAG_KEY.fullmatch(name):
            raise node.cannot_enforce("properties", "This model cannot write that name. Use letters, digits and `_`.")
        if not (cases := list(_cases(self._schema, node))):
            raise no_value(node)
        others = [case for case in cases if case["type"] != "string"]
        if self._states_types:
            others = []
        elif not any(len(case) > 1 for case in others) and {"type": "string"} in cases:
            cases = [Node(node.pointer, {"type": "string"})]  # any text is a value that fits
        # Text that the parser would read as another type could break that type's limits.
        starts = {_READ_AS[case["type"]] for case in others if len(case) > 1 and case["type"] in _READ_AS}
        unlike = [f"~/\\s*(?:{'|'.join(sorted(starts))})(?s:.*)/"] if starts else []

        def option(case: Node) -> str:
            before, close = tags.around(name or "", case["type"])
            middle = tags.around("", case["type"])[0].removeprefix(tags.open)
            key = Verbatim(before.removeprefix(tags.open).removesuffix(middle))
            if name is None:
                head = f"{lark.fixed(tags.open)} {_ANY_KEY} {lark.fixed(middle)}"
            else:
                head = lark.fixed(tags.open, key, middle)
            if case["type"] != "string":
                return f"{head} {self._json.write(case)} {lark.fixed(close)}"
            return f"{head} {_raw(lark, _patterns(case) + ([] if 'enum' in case else unlike), close, tags.open)}"

        return lark.either(map(option, cases))


def _raw(lark: Lark, patterns: list[str], close: str, open: str = "") -> str:
    """A string that is not escaped, and the mark that ends it. The parser would take `open` for a quoted call's."""
    avoid = [close.strip(), open]
    return lark.text(avoid, close, patterns) if patterns else lark.free_text(avoid, close)


def _patterns(node: Node) -> list[str]:
    """Terminals that the node's strings all match."""
    patterns = [f"({' | '.join(map(literal, node['enum']))})"] if "enum" in node else []
    if "minLength" in node or "maxLength" in node:
        patterns.append(f"/(?s:.){{{node.get('minLength', 0)},{node.get('maxLength', '')}}}/")
    if "format" in node:
        patterns.append(f"/{regex_to_lark(_FORMATS[node['format']])}/")
    if "pattern" in node:
        patterns.append(f"({' | '.join(map(_anchored, _branches(node['pattern'])))})")
    return patterns


def _branches(pattern: str) -> list[list[str]]:
    branches: list[list[str]] = [[]]
    depth = 0
    for part in (match[0] for match in REGEX_PART.finditer(pattern)):
        depth += part.startswith("(") - (part == ")")
        if part == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(part)
    return branches


def _anchored(parts: list[str]) -> str:
    """A schema's pattern may match anywhere in a string, but a terminal's must match all of it."""
    starts, ends = parts[:1] == ["^"], parts[-1:] == ["$"]
    middle = regex_to_lark("".join(parts[starts : len(parts) - ends]), "dw")
    return f"{'' if starts else ANY} /(?:{middle})/ {'' if ends else ANY}"


def _cases(schema: Schema, node: Node) -> Iterator[Node]:
    """Schemas of one type each, whose union is the node. None is a union or a reference, and `const` is an `enum`."""
    if "oneOf" in node:
        raise node.cannot_enforce("oneOf", "A value might fit several of its members. Use `anyOf`.")
    if keyword := next((keyword for keyword in ("$ref", "anyOf", "allOf") if keyword in node), ""):
        rest = Node(node.pointer, {key: value for key, value in node.items() if key != keyword})
        members = [schema.defs[node["$ref"]]] if keyword == "$ref" else node[keyword]
        if keyword == "allOf" and len(members) != 1:
            rest, members = (
                Node(node.pointer, rest | ({"allOf": members[1:]} if members else {})),
                members[:1] or [rest],
            )
        for own in _cases(schema, rest):
            for case in (case for member in members for case in _cases(schema, member)):
                yield from _both(own, case, node, keyword)
        return
    values = [node["const"]] if "const" in node else node.get("enum")
    for kind in node.types:
        if kind == "integer" and "number" in node.types:
            continue
        case = Node(node.pointer, {"type": kind} | {key: node[key] for key in KEYWORDS_OF[kind] if key in node})
        if values is not None:
            case["enum"] = [value for value in values if type_of(value) in (kind, kind.replace("number", "integer"))]
        if case.get("enum") != []:
            yield case


def _both(one: Node, other: Node, whole: Node, keyword: str) -> Iterator[Node]:
    kinds = {one["type"], other["type"]}
    if len(kinds) > 1 and kinds != {"integer", "number"}:
        return
    differing = [key for key in one if key != "type" and other.get(key, one[key]) != one[key]]
    # An object's keywords depend on each other, so those of two schemas cannot be put side by side.
    if differing or (kinds <= {"object", "array"} and len(one) > 1 and len(other) > 1 and one != other):
        raise whole.cannot_enforce(keyword, _ADVICE)
    yield Node(other.pointer, one | other | {"type": min(kinds)})
