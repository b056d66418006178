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
from functools import cache
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from .exact_numbers import as_json, grammar_of, no_value
from .schema_rewrite import DEFS, Node, Schema, SchemaError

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


def compile_schema(document: dict[str, Any]) -> str:
    schema = Schema(document)
    _check_lengths(schema)
    grammar = grammar_of(schema)
    if len(grammar) > MAX_GRAMMAR_CHARACTERS:
        raise SchemaError(TOO_COMPLEX)
    if complaint := _complaint(grammar):
        raise _explain(schema, complaint)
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
            raise no_value(node)
    for node in schema.nodes():
        names = max(map(_least_length, node.get("patternProperties", ())), default=0)
        if MAX_FORCED_CHARACTERS < max(names, _shortest(node, shortest)) < math.inf:
            raise SchemaError(
                f"`{node.place[-200:]}` asks for more than {MAX_FORCED_CHARACTERS:,} characters at the least. "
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
    least, anything = min(node.get(low, 0), 2**31), Node(node.place, {})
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


def _complaint(grammar: str) -> str:
    if grammar.startswith("{"):
        grammar = LLMatcher.grammar_from_json_schema(grammar)
    matcher = LLMatcher(_tokenizer(), grammar, log_level=0)
    matcher.compute_bitmask()
    return matcher.get_error()


def _explain(schema: Schema, complaint: str) -> SchemaError:
    """llguidance names no place, so this looks for the smallest part that fails alone, and the keyword to blame."""

    def fails(node: Node) -> str:
        stubs = {each["$ref"].removeprefix(DEFS): True for each in node.walk() if "$ref" in each}
        return _complaint(as_json({**node, "$defs": stubs}))

    def is_same(other: str) -> bool:
        return bool(other) and _is_unsatisfiable(other) == _is_unsatisfiable(complaint)

    node = None
    candidates = [schema.root, *schema.defs.values()]
    while found := next((each for each in candidates if is_same(fails(each))), None):
        node, candidates = found, _needed(found) if _is_unsatisfiable(complaint) else list(found.children())
    if _is_unsatisfiable(complaint):
        return no_value(node or schema.root)
    if node is None:  # it takes a reference to show
        beside = (each for each in schema.nodes() if "$ref" in each and len(each) > 1)
        if "circular" in complaint:
            return next(beside, schema.root).cannot_enforce("$ref", _ADVICE["$ref"])
        if "oneOf" in complaint and (union := next((each for each in schema.nodes() if "oneOf" in each), None)):
            return union.cannot_enforce("oneOf", _ADVICE["oneOf"])
        return SchemaError(TOO_COMPLEX)
    for keyword in sorted(node, key=lambda keyword: (keyword not in _ADVICE, keyword in ("type", "format"))):
        if not fails(Node(node.place, {key: value for key, value in node.items() if key != keyword})):
            return node.cannot_enforce(keyword, _ADVICE.get(keyword, "It is too complex. Simplify it, or remove it."))
    return SchemaError(f"`{node.place[-200:]}` cannot be enforced: {complaint.splitlines()[0][:200]}")


def _needed(node: Node) -> list[Node]:
    """Subschemas without a value for which the node has none."""
    required = [value for name, value in node.get("properties", {}).items() if name in node.get("required", ())]
    return [*required, *node.get("allOf", ()), *node.get("prefixItems", [])[: node.get("minItems", 0)]]


def _is_unsatisfiable(complaint: str) -> bool:
    return complaint.startswith(("Unsatisfiable", "NoExtension"))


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
