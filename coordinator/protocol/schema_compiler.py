"""A process that turns JSON schemas into grammars and tries them, with little memory and CPU time.

A few bytes of schema can make llguidance take gigabytes or overflow its stack, and only a process can be stopped
in native code. What compiles here is also cheap enough for the last stage.
"""

import json
import math
import re
import resource
import signal
import sys
from collections.abc import Iterator
from decimal import Decimal
from functools import cache
from itertools import count
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from .schema_rewrite import BOUNDS, DEFS, FLOAT_DIGITS, KEYWORDS_OF, Node, Schema, SchemaError, nothing, type_of

CPU_SECONDS = 1.0  # for one schema
MEMORY_BYTES = 100 << 20
MAX_GRAMMAR_CHARACTERS = 256 << 10  # it travels with every sequence
MAX_FORCED_CHARACTERS = 32768  # llguidance works out at once all the text that a schema leaves no choice about
TOO_COMPLEX = (
    "it is too complex to compile. Use fewer `allOf` and `anyOf` inside each other, fewer values in `enum`, "
    "or simpler patterns."
)

_ADVICE = {
    "oneOf": "A value might fit several of its members. Use `anyOf`, or give each member a required `const` property.",
    "pattern": "Write it without look-around, back-references and word boundaries, and with smaller counts.",
    "patternProperties": "Use patterns that no name matches two of, without look-around or back-references.",
    "$ref": "It refers to a schema that contains it. Remove the keywords beside it.",
    "minProperties": "Remove it, or make all of `properties` required.",
    "maxProperties": "Remove it, or make all of `properties` required.",
    "multipleOf": "Use a number with fewer digits.",
}
_REGEX_PART = re.compile(
    r"\{(?P<least>\d+)(?:,\d*)?\}|\\.(?:\{[^\d}]\w*\})?|\[(?:\\.|[^\]\\])*\]|\((?:\?\w*:)?|.", re.S
)

# With free white space, a weak model can spend all its tokens on it.
_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_EXACT_BELOW = 2**53  # from here on, floats skip integers and have no fractions
_COMMA, _COLON = '", "', '": "'


def compile_schema(document: dict[str, Any]) -> str:
    schema = Schema(document)
    _check_lengths(schema)
    grammar = _grammar_of(schema)
    if len(grammar) > MAX_GRAMMAR_CHARACTERS:
        raise SchemaError(TOO_COMPLEX)
    if error := _compile_error(grammar):
        raise _explain(schema, error)
    return grammar


def _check_lengths(schema: Schema) -> None:
    """Refuses a value that can never end, or whose shortest form is very long."""
    shortest = dict.fromkeys(schema.defs, math.inf)
    before = None
    while before != shortest:
        before = dict(shortest)
        for ref, node in reversed(schema.defs.items()):
            shortest[ref] = _shortest(node, shortest)
    for node in (*reversed(schema.defs.values()), schema.root):
        if _shortest(node, shortest) == math.inf:
            raise _no_value(node)
    for node in schema.nodes():
        names = max(map(_least_length, node.get("patternProperties", ())), default=0)
        if MAX_FORCED_CHARACTERS < max(names, _shortest(node, shortest)) < math.inf:
            raise SchemaError(
                f"`{node.pointer[-200:]}` asks for more than {MAX_FORCED_CHARACTERS:,} characters at the least. "
                "Lower its `minLength`, its `minItems` or the counts in its `pattern`, or shorten its `const`."
            )


def _shortest(node: Node, defs: dict[str, float]) -> float:
    """About the length of its shortest value, or infinity if it has none."""
    lengths = [min((_shortest_of(name, node, defs) for name in node.types), default=math.inf)]
    lengths += [_shortest(member, defs) for member in node.get("allOf", ())]
    for keyword in node.keys() & {"anyOf", "oneOf"}:
        lengths.append(min((_shortest(member, defs) for member in node[keyword]), default=math.inf))
    if "$ref" in node:
        lengths.append(defs[node["$ref"]])
    if "enum" in node:
        lengths.append(min(map(len, map(str, node["enum"])), default=math.inf))
    return max(*lengths, len(str(node.get("const", ""))))


def _shortest_of(kind: str, node: Node, defs: dict[str, float]) -> float:
    low, high = {"string": ("minLength", "maxLength"), "array": ("minItems", "maxItems")}.get(kind, ("", ""))
    if kind in ("integer", "number"):
        return math.inf if node.get("minimum", -math.inf) > node.get("maximum", math.inf) else 1
    if node.get(low, 0) > node.get(high, math.inf):
        return math.inf
    least, anything = min(node.get(low, 0), 2**31), Node(node.pointer, {})
    if kind == "string":
        return 2 + max(least, _least_length(node.get("pattern", "")))
    if kind == "array":
        prefix = node.get("prefixItems", [])[:least]
        rest = (least - len(prefix)) * (2 + _shortest(node.get("items", anything), defs)) if least > len(prefix) else 0
        return 2 + sum(2 + _shortest(item, defs) for item in prefix) + rest
    if kind == "object":
        other = anything if "patternProperties" in node else node.get("additionalProperties", anything)
        properties = node.get("properties", {})
        return 2 + sum(
            len(name) + 4 + _shortest(properties.get(name, other), defs) for name in node.get("required", ())
        )
    return 4


def _least_length(pattern: str) -> int:
    """About how much text a regular expression requires, along its longest branch."""
    groups = [[0]]  # for each open one, the lengths of its branches so far
    last = 0  # the length of what a count would repeat
    for part in _REGEX_PART.finditer(pattern):
        if part[0][0] == "(":
            groups.append([0])
        elif part[0] == "|":
            groups[-1].append(0)
        elif part["least"]:
            groups[-1][-1] += min(last * max(0, int(part["least"][:10]) - 1), 2**31)
        else:
            last = max(groups.pop()) if part[0] == ")" and len(groups) > 1 else 1
            groups[-1][-1] += last
    return max(groups[0])


@cache
def _tokenizer() -> LLTokenizer:
    return LLTokenizer("byte")


def _compile_error(grammar: str) -> str:
    if grammar.startswith("{"):
        grammar = LLMatcher.grammar_from_json_schema(grammar)
    matcher = LLMatcher(_tokenizer(), grammar, log_level=0)
    matcher.compute_bitmask()
    return matcher.get_error()


def _explain(schema: Schema, error: str) -> SchemaError:
    """llguidance names no location, so this finds the smallest part that fails alone, and the keyword to blame."""

    def fails(node: Node) -> str:
        stubs = {each["$ref"].removeprefix(DEFS): True for each in node.walk() if "$ref" in each}
        return _compile_error(_as_json({**node, "$defs": stubs}))

    def is_same(other: str) -> bool:
        return bool(other) and _is_unsatisfiable(other) == _is_unsatisfiable(error)

    node = None
    candidates = [schema.root, *schema.defs.values()]
    while found := next((each for each in candidates if is_same(fails(each))), None):
        node, candidates = found, _needed(found) if _is_unsatisfiable(error) else list(found.children())
    if _is_unsatisfiable(error):
        return _no_value(node or schema.root)
    if node is None:  # it takes a reference to show
        beside = (each for each in schema.nodes() if "$ref" in each and len(each) > 1)
        if "circular" in error:
            return next(beside, schema.root).cannot_enforce("$ref", _ADVICE["$ref"])
        if "oneOf" in error and (union := next((each for each in schema.nodes() if "oneOf" in each), None)):
            return union.cannot_enforce("oneOf", _ADVICE["oneOf"])
        return SchemaError(TOO_COMPLEX)
    for keyword in sorted(node, key=lambda keyword: (keyword not in _ADVICE, keyword in ("type", "format"))):
        if not fails(Node(node.pointer, {key: value for key, value in node.items() if key != keyword})):
            return node.cannot_enforce(keyword, _ADVICE.get(keyword, "It is too complex. Simplify it, or remove it."))
    return SchemaError(f"`{node.pointer[-200:]}` cannot be enforced: {error.splitlines()[0][:200]}")


def _needed(node: Node) -> list[Node]:
    """Subschemas without a value for which the node has none."""
    required = [value for name, value in node.get("properties", {}).items() if name in node.get("required", ())]
    return [*required, *node.get("allOf", ()), *node.get("prefixItems", [])[: node.get("minItems", 0)]]


def _is_unsatisfiable(error: str) -> bool:
    return error.startswith(("Unsatisfiable", "NoExtension"))


def _grammar_of(schema: Schema) -> str:
    """The grammar for the last stage: a JSON schema, or Lark if the schema has numbers that a float would round."""
    writer = _LarkWriter(schema)
    return writer.lark() if writer.needs_lark(schema.root) else _as_json(schema.standalone(schema.root))


def _as_json(schema: dict[str, Any]) -> str:
    return json.dumps(schema | {"x-guidance": _OPTIONS}, ensure_ascii=False, separators=(",", ":"))


class _LarkWriter:
    """Writes in Lark the paths to numbers that llguidance, which reads them as floats, would round."""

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
            return self._rule(f"%json {_as_json(self._schema.standalone(node))}")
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
            raise _no_value(node)
        return self._rule(" | ".join(map(_literal, values)), "VALUES")

    def _typed(self, whole: Node, name: str) -> str:
        node = Node(whole.pointer, {"type": name} | {key: whole[key] for key in KEYWORDS_OF[name] if key in whole})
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
            raise _no_value(node)
        options = [self._rule(f"/{integers}/", "INTEGER")]
        edge = _EXACT_BELOW // 2  # floats have fractions only below it
        if node["type"] == "number" and (low is None or low < edge) and (high is None or high > -edge):
            small = {keyword: node[keyword] for keyword in exact if abs(node[keyword]) < edge}
            options.append(
                self._value(Node(node.pointer, {"type": "number", "minimum": -edge, "maximum": edge} | small))
            )
        return self._rule(" | ".join(options))

    def _array(self, node: Node) -> str:
        least, most = node.get("minItems", 0), node.get("maxItems")
        prefix, items = node.get("prefixItems", [])[:most], node.get("items", Node(node.pointer, {}))
        rest = ""
        if items != nothing(node.pointer) and most != len(prefix):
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
        required, other = node.get("required", []), node.get("additionalProperties", Node(node.pointer, {}))
        properties = node.get("properties", {})
        properties = properties | {name: other for name in required if name not in properties}
        if not properties:
            pair = f"{self._value(Node(node.pointer, {'type': 'string'}))} {_COLON} {self._value(other)}"
            return self._rule(f'"{{" ({pair} ({_COMMA} {pair})*)? "}}"')
        first = later = '"}"'  # the rest of the object, with no pair before it and with one
        for name, value in reversed(properties.items()):
            if value != nothing(node.pointer):
                pair = f"{_literal(name)} {_COLON} {self._value(value)} {later}"
                first = self._rule(pair if name in required else f"{pair} | {first}")
                later = self._rule(f"{_COMMA} {pair}" if name in required else f"{_COMMA} {pair} | {later}")
        return self._rule(f'"{{" {first}')


def _no_value(node: Node) -> SchemaError:
    return SchemaError(
        f"`{node.pointer[-200:]}` allows no value. Check that its keywords agree, and that a `$ref` to itself has a "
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


def _answer(line: bytes) -> dict[str, str]:
    try:
        return {"grammar": compile_schema(json.loads(line))}
    except SchemaError as error:
        return {"refusal": str(error)}
    except (MemoryError, RecursionError):
        return {"refusal": TOO_COMPLEX}
    except ValueError as error:  # such as an `$id` that is no URI, or nesting too deep for llguidance's JSON reader
        return {"refusal": f"{str(error)[:200]}."}


def main() -> None:
    """Answers each line of its input with a line. Past a limit, a signal ends it."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        answer = _answer(line)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
