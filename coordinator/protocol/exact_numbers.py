"""llguidance reads a schema's numbers as floats. Where that would round one, the way to it is written in Lark."""

import json
import math
from collections.abc import Iterator
from decimal import Decimal
from itertools import count
from typing import Any

from .schema_rewrite import BOUNDS, FLOAT_DIGITS, KEYWORDS_OF, Node, Schema, SchemaError, nothing, type_of

# With free white space, a weak model can spend all its tokens on it.
_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_EXACT_BELOW = 2**53  # from here on, floats skip integers and have no fractions
_COMMA, _COLON = '", "', '": "'


def grammar_of(schema: Schema) -> str:
    """What the last stage compiles: JSON, or a Lark grammar that leaves all but the exact numbers' way to JSON."""
    writer = _Writer(schema)
    return writer.lark() if writer.needs_lark(schema.root) else as_json(schema.standalone(schema.root))


def as_json(schema: dict[str, Any]) -> str:
    return json.dumps(schema | {"x-guidance": _OPTIONS}, ensure_ascii=False, separators=(",", ":"))


class _Writer:
    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._rules: dict[str, str] = {}  # names, by body
        self._numbers = count()
        self._refs: list[str] = []  # that rules have used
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

    def lark(self) -> str:
        lines = [f"start: {self._value(self._schema.root)}"]
        for number, ref in enumerate(self._refs):  # grows meanwhile
            lines.append(f"def_{number}: {self._value(self._schema.defs[ref])}")
        return "\n".join([*lines, *(f"{name}: {body}" for body, name in self._rules.items())])

    def _rule(self, body: str, prefix: str = "rule") -> str:
        """A prefix in capitals makes a terminal."""
        return self._rules.setdefault(body, f"{prefix}_{next(self._numbers)}")

    def _value(self, node: Node) -> str:
        if not self.needs_lark(node):
            return self._rule(f"%json {as_json(self._schema.standalone(node))}")
        if "$ref" in node:
            _only(node, "$ref")
            self._refs += [] if node["$ref"] in self._refs else [node["$ref"]]
            return f"def_{self._refs.index(node['$ref'])}"
        if "anyOf" in node:
            _only(node, "anyOf")
            return self._rule(" | ".join(map(self._value, node["anyOf"])))
        if keyword := next((keyword for keyword in ("const", "enum") if keyword in node), ""):
            _only(node, keyword, "type")
            return self._listed(node, [node["const"]] if keyword == "const" else node["enum"])
        _only(node, "type", *(keyword for keywords in KEYWORDS_OF.values() for keyword in keywords))
        return self._rule(" | ".join(self._typed(node, name) for name in node.types))

    def _listed(self, node: Node, values: list[Any]) -> str:
        types = {*node.types, *(["integer"] if "number" in node.types else [])}
        if not (values := [value for value in values if type_of(value) in types]):
            raise no_value(node)
        return self._rule(" | ".join(map(_literal, values)), "VALUES")

    def _typed(self, whole: Node, name: str) -> str:
        node = Node(whole.place, {"type": name} | {key: whole[key] for key in KEYWORDS_OF[name] if key in whole})
        if not self.needs_lark(node):
            return self._value(node)
        return self._object(node) if name == "object" else self._array(node) if name == "array" else self._number(node)

    def _number(self, node: Node) -> str:
        _only(node, "type", *BOUNDS)
        exact = {keyword: Decimal(repr(node[keyword])) for keyword in BOUNDS if keyword in node}
        lows = [math.ceil(exact["minimum"])] if "minimum" in exact else []
        lows += [math.floor(exact["exclusiveMinimum"]) + 1] if "exclusiveMinimum" in exact else []
        highs = [math.floor(exact["maximum"])] if "maximum" in exact else []
        highs += [math.ceil(exact["exclusiveMaximum"]) - 1] if "exclusiveMaximum" in exact else []
        low, high = max(lows, default=None), min(highs, default=None)
        if not (integers := "|".join(_integers(low, high))):
            raise no_value(node)
        options = [self._rule(f"/{integers}/", "INTEGER")]
        edge = _EXACT_BELOW // 2  # floats have fractions only below it
        if node["type"] == "number" and (low is None or low < edge) and (high is None or high > -edge):
            small = {keyword: node[keyword] for keyword in exact if abs(node[keyword]) < edge}
            options.append(self._value(Node(node.place, {"type": "number", "minimum": -edge, "maximum": edge} | small)))
        return self._rule(" | ".join(options))

    def _array(self, node: Node) -> str:
        least, most = node.get("minItems", 0), node.get("maxItems")
        prefix, items = node.get("prefixItems", [])[:most], node.get("items", Node(node.place, {}))
        rest = ""
        if items != nothing(node.place) and most != len(prefix):
            item, done = self._value(items), max(1, len(prefix))
            if most != done:
                rest = f"({_COMMA} {item}){{{max(0, least - done)},{'' if most is None else most - done}}}"
            prefix = prefix or [items]
        for index in reversed(range(len(prefix))):
            rule = self._rule(f"{_COMMA if index else ''} {self._value(prefix[index])} {rest}")
            rest = rule if index < least else f"{rule}?"
        return self._rule(f'"[" {rest} "]"')

    def _object(self, node: Node) -> str:
        """An object that lists its properties gets no others."""
        _only(node, "type", "properties", "additionalProperties", "required")
        required, other = node.get("required", []), node.get("additionalProperties", Node(node.place, {}))
        properties = node.get("properties", {})
        properties = properties | {name: other for name in required if name not in properties}
        if not properties:
            pair = f"{self._value(Node(node.place, {'type': 'string'}))} {_COLON} {self._value(other)}"
            return self._rule(f'"{{" ({pair} ({_COMMA} {pair})*)? "}}"')
        first = later = '"}"'  # the rest of the object, with no pair before it and with one
        for name, value in reversed(properties.items()):
            if value != nothing(node.place):
                pair = f"{_literal(name)} {_COLON} {self._value(value)} {later}"
                first = self._rule(pair if name in required else f"{pair} | {first}")
                later = self._rule(f"{_COMMA} {pair}" if name in required else f"{_COMMA} {pair} | {later}")
        return self._rule(f'"{{" {first}')


def no_value(node: Node) -> SchemaError:
    return SchemaError(
        f"`{node.place[-200:]}` allows no value. Check that its keywords agree, and that a `$ref` to itself has a "
        "way to end, such as an optional property or `null` under `anyOf`."
    )


def _only(node: Node, *keywords: str) -> None:
    if other := next((keyword for keyword in node if keyword not in keywords), None):
        advice = "It applies to a number that needs more than a float's precision. Remove it, or use a smaller number."
        raise node.cannot_enforce(other, advice)


def _holds_rounded(node: Node) -> bool:
    bounds = (abs(node[keyword]) >= _EXACT_BELOW for keyword in BOUNDS if keyword in node)
    return any(bounds) or _is_rounded(node.get("const")) or _is_rounded(node.get("enum"))


def _is_rounded(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_is_rounded, value.values() if isinstance(value, dict) else value))
    if isinstance(value, float):  # its reader is exact only where one multiplication of two floats gives the number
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
