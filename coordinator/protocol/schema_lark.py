"""Writes a schema's values as Lark rules, where llguidance's own reading of JSON schemas will not do."""

import json
import math
import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any

from ..dialects.grammar import Lark
from .schema_rewrite import BOUNDS, FLOAT_DIGITS, KEYWORDS_OF, Node, Schema, SchemaError, nothing, type_of

REGEX_PART = re.compile(r"\{(?P<least>\d+)(?:,\d*)?\}|\\.(?:\{[^\d}]\w*\})?|\[(?:\\.|[^\]\\])*\]|\((?:\?\w*:)?|.", re.S)
# With free white space, a weak model can spend all its tokens on it.
_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_EXACT_BELOW = 2**53  # from here on, floats skip integers and have no fractions


def as_json(schema: dict[str, Any]) -> str:
    return json.dumps(schema | {"x-guidance": _OPTIONS}, ensure_ascii=False, separators=(",", ":"))


class LarkWriter:
    """Writes in Lark the paths to numbers that llguidance, which reads them as floats, would round."""

    advice = "It applies to a number that needs more than a float's precision. Remove it, or use a smaller number."
    comma, colon = '", "', '": "'

    def __init__(self, schema: Schema, lark: Lark) -> None:
        self._schema = schema
        self._lark = lark
        self._refs: dict[str, str] = {}  # the rules' names
        self._unwritten: list[str] = []
        self._inexact: set[str] = set()  # keys of `defs`
        while True:
            known = len(self._inexact)
            for ref, node in reversed(schema.defs.items()):
                if ref not in self._inexact and self.needs_lark(node):
                    self._inexact.add(ref)
            if len(self._inexact) == known:
                break

    def needs_lark(self, node: Node) -> bool:
        return any(each.get("$ref") in self._inexact or _holds_rounded(each) for each in node.walk())

    def write(self, node: Node) -> str:
        return self._complete(self.value(node))

    def _complete(self, terms: str) -> str:
        """Writes the definitions that `terms` refer to."""
        while self._unwritten:
            ref = self._unwritten.pop()
            self._lark.define(self._refs[ref], self.value(self._schema.defs[ref]))
        return terms

    def _reference(self, ref: str) -> str:
        if ref not in self._refs:
            self._refs[ref] = self._lark.name("def")
            self._unwritten.append(ref)
        return self._refs[ref]

    def only(self, node: Node, *keywords: str) -> None:
        if other := next((keyword for keyword in node if keyword not in keywords), None):
            raise node.cannot_enforce(other, self.advice)

    def value(self, node: Node) -> str:
        if not self.needs_lark(node):
            return self._lark.rule(f"%json {as_json(self._schema.standalone(node))}")
        if "$ref" in node:
            self.only(node, "$ref")
            return self._reference(node["$ref"])
        if "anyOf" in node:
            self.only(node, "anyOf")
            return self._lark.rule(" | ".join(map(self.value, node["anyOf"])))
        if keyword := next((keyword for keyword in ("const", "enum") if keyword in node), ""):
            self.only(node, keyword, "type")
            return self._listed(node, [node["const"]] if keyword == "const" else node["enum"])
        self.only(node, "type", *(keyword for keywords in KEYWORDS_OF.values() for keyword in keywords))
        return self._lark.rule(" | ".join(self._typed(node, name) for name in node.types))

    def _listed(self, node: Node, values: list[Any]) -> str:
        types = {*node.types, *(["integer"] if "number" in node.types else [])}
        if not (values := [value for value in values if type_of(value) in types]):
            raise no_value(node)
        return self._lark.rule(" | ".join(map(_literal, values)), "VALUES")

    def _typed(self, whole: Node, name: str) -> str:
        node = Node(whole.pointer, {"type": name} | {key: whole[key] for key in KEYWORDS_OF[name] if key in whole})
        if not self.needs_lark(node):
            return self.value(node)
        return self._object(node) if name == "object" else self._array(node) if name == "array" else self._number(node)

    def _number(self, node: Node) -> str:
        self.only(node, "type", *BOUNDS)
        exact = {keyword: Decimal(repr(node[keyword])) for keyword in BOUNDS if keyword in node}
        lows = [math.ceil(exact["minimum"])] if "minimum" in exact else []
        lows += [math.floor(exact["exclusiveMinimum"]) + 1] if "exclusiveMinimum" in exact else []
        highs = [math.floor(exact["maximum"])] if "maximum" in exact else []
        highs += [math.ceil(exact["exclusiveMaximum"]) - 1] if "exclusiveMaximum" in exact else []
        low, high = max(lows, default=None), min(highs, default=None)
        if not (integers := "|".join(_integers(low, high))):
            raise no_value(node)
        options = [self._lark.rule(f"/{integers}/", "INTEGER")]
        edge = _EXACT_BELOW // 2  # floats have fractions only below it
        if node["type"] == "number" and (low is None or low < edge) and (high is None or high > -edge):
            small = {keyword: node[keyword] for keyword in exact if abs(node[keyword]) < edge}
            options.append(
                self.value(Node(node.pointer, {"type": "number", "minimum": -edge, "maximum": edge} | small))
            )
        return self._lark.rule(" | ".join(options))

    def _array(self, node: Node) -> str:
        least, most = node.get("minItems", 0), node.get("maxItems")
        prefix, items = node.get("prefixItems", [])[:most], node.get("items", Node(node.pointer, {}))
        rest = ""
        if items != nothing(node.pointer) and most != len(prefix):
            item, done = self.value(items), max(1, len(prefix))
            if most != done:
                rest = f"({self.comma} {item}){{{max(0, least - done)},{'' if most is None else most - done}}}"
            prefix = prefix or [items]
        for index in reversed(range(len(prefix))):
            rule = self._lark.rule(f"{self.comma if index else ''} {self.value(prefix[index])} {rest}")
            rest = rule if index < least else f"{rule}?"
        return self._lark.rule(f'"[" {rest} "]"')

    def _object(self, node: Node) -> str:
        self.only(node, "type", "properties", "additionalProperties", "required")
        key = self.value(Node(node.pointer, {"type": "string"}))
        return self._lark.rule('"{" ' + self.members(node, _literal, key, self.colon, '"}"'))

    def members(self, node: Node, key: Callable[[str], str], any_key: str, colon: str, end: str) -> str:
        """An object after its opening bracket. One that lists its properties gets no others."""
        properties, required, other = members_of(node)
        if not properties and other != nothing(node.pointer):
            pair = f"{any_key} {colon} {self.value(other)}"
            return f"({pair} ({self.comma} {pair})*)? {end}"
        first = later = end  # the rest of the object, with no pair before it and with one
        for name, value in reversed(properties.items()):
            if value != nothing(node.pointer):
                pair = f"{key(name)} {colon} {self.value(value)} {later}"
                first = self._lark.rule(pair if name in required else f"{pair} | {first}")
                later = self._lark.rule(
                    f"{self.comma} {pair}" if name in required else f"{self.comma} {pair} | {later}"
                )
        return first


def members_of(node: Node) -> tuple[dict[str, Node], list[str], Node]:
    """An object's properties, with any that is required but not listed; the required names; the schema of others."""
    required, other = node.get("required", []), node.get("additionalProperties", Node(node.pointer, {}))
    listed = node.get("properties", {})
    return listed | {name: other for name in required if name not in listed}, required, other


def no_value(node: Node) -> SchemaError:
    return SchemaError(
        f"`{node.pointer[-200:]}` allows no value. Check that its keywords agree, and that a `$ref` to itself has a "
        "way to end, such as an optional property or `null` under `anyOf`."
    )


def _holds_rounded(node: Node) -> bool:
    bounds = (abs(node[keyword]) >= _EXACT_BELOW for keyword in BOUNDS if keyword in node)
    return any(bounds) or _is_rounded(node.get("const")) or _is_rounded(node.get("enum"))


def _is_rounded(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_is_rounded, value.values() if isinstance(value, dict) else value))
    if isinstance(value, float):  # llguidance's parser is exact only if one multiplication of floats gives it
        written = Decimal(repr(value))
        if len(written.as_tuple().digits) > FLOAT_DIGITS or written.adjusted() < -7:
            return True
    return isinstance(value, int | float) and abs(value) >= _EXACT_BELOW


def _literal(value: Any) -> str:
    return json.dumps(json.dumps(value, ensure_ascii=False), ensure_ascii=False)


def _integers(low: int | None, high: int | None) -> Iterator[str]:
    """Regular expressions for the integers from `low` to `high`."""
    if low is None or low < 0:
        magnitudes = _naturals(1 if high is None else max(1, -high), None if low is None else -low)
        yield from (f"-{each}" for each in magnitudes)
    yield from _naturals(max(0, low or 0), high)


def _naturals(low: int, high: int | None) -> Iterator[str]:
    if high is None:
        yield f"[1-9][0-9]{{{len(str(low))},}}"
        high = 10 ** len(str(low)) - 1
    while low <= high:
        digits = str(low)
        free = min(len(digits) - len(digits.rstrip("0")), len(digits) - 1, len(str(high - low + 1)) - 1)
        prefix, first = digits[: -free - 1], int(digits[-free - 1])
        last = min(9, first + (high - low + 1) // 10**free - 1)
        yield f"{prefix}[{first}-{last}]" + (f"[0-9]{{{free}}}" if free else "")
        low += (last - first + 1) * 10**free
