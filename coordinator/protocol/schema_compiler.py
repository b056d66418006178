"""A process that turns JSON schemas into grammars and tries them, with little memory and CPU time.

A few bytes of schema can make llguidance take gigabytes or overflow its stack, and only a process can be stopped
in native code. What compiles here is also cheap enough for the last stage.
"""

import json
import math
import resource
import signal
import sys
from contextlib import suppress
from functools import cache
from typing import Any

import msgspec
from llguidance import LLMatcher, LLTokenizer

from ..dialects.grammar import Lark, Vocabulary, write_reply
from ..dialects.records import Syntax, Tags
from ..dialects.registry import DIALECTS, REASONING
from .schema_arguments import arguments_of
from .schema_lark import REGEX_PART, LarkWriter, as_json, no_value
from .schema_rewrite import DEFS, Node, Schema, SchemaError

CPU_SECONDS = 1.0  # for one request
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


class Signature(msgspec.Struct, frozen=True):
    """A tool, as far as its calls are held to anything."""

    name: str
    keys: list[str]  # of its arguments, for when they are not held to a schema
    schema: dict[str, Any] | None = None
    strict: bool = False  # if not, a schema that cannot be enforced is done without


class Wanted(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a grammar is to allow."""

    answer: dict[str, Any] | None = None  # the schema of the content
    reasoning: str | None = None
    dialect: str | None = None
    tools: list[Signature] = []
    must_call: bool = False
    parallel: bool = True
    vocabulary: Vocabulary = Vocabulary()

    @property
    def is_plain(self) -> bool:
        """Whether the reply is the JSON value alone."""
        return self.reasoning is None and not self.tools


class Compiled(msgspec.Struct, frozen=True):
    grammar: str = ""
    refusal: str = ""
    part: str | None = None  # the tool whose schema is refused, or "" for the answer's


class _PartError(SchemaError):
    def __init__(self, part: str, cause: SchemaError) -> None:
        super().__init__(str(cause))
        self.part = part


def compile_schema(document: dict[str, Any]) -> str:
    schema = _read(document)
    grammar = _grammar_of(schema)
    if len(grammar) > MAX_GRAMMAR_CHARACTERS:
        raise SchemaError(TOO_COMPLEX)
    if error := _compile_error(grammar):
        raise _explain(schema, error)
    return grammar


def _compile_reply(wanted: Wanted) -> str:
    """It is tried with its marks as text, since this process does not have the model's tokenizer."""
    answer = None
    if wanted.answer is not None:
        try:
            answer = _tried(wanted.answer, Syntax.JSON)
        except SchemaError as error:
            raise _PartError("", error) from None
    syntax = DIALECTS[wanted.dialect].arguments if wanted.dialect else Syntax.JSON
    tools = {tool.name: _enforceable(tool, syntax) for tool in wanted.tools}

    def written(vocabulary: Vocabulary) -> str:
        lark = Lark(vocabulary)
        write_reply(
            lark,
            DIALECTS[wanted.dialect] if wanted.dialect else None,
            REASONING[wanted.reasoning] if wanted.reasoning else None,
            {name: arguments_of(schema, lark, syntax) for name, schema in tools.items()},
            answer=LarkWriter(answer, lark).write(answer.root) if answer else None,
            must_call=wanted.must_call,
            parallel=wanted.parallel,
        )
        return str(lark)

    grammar = written(wanted.vocabulary)
    if len(grammar) > MAX_GRAMMAR_CHARACTERS or _compile_error(written(Vocabulary())):
        raise SchemaError(TOO_COMPLEX)
    return grammar


def _enforceable(tool: Signature, syntax: Syntax | Tags) -> Schema:
    if tool.schema is not None:
        try:
            return _tried(tool.schema, syntax)
        except SchemaError as error:
            if tool.strict:
                raise _PartError(tool.name, error) from None
    if isinstance(syntax, Tags):  # a key that came twice would spoil the call
        with suppress(SchemaError):
            arguments_of(schema := Schema({"properties": dict.fromkeys(tool.keys, True)}), Lark(Vocabulary()), syntax)
            return schema
    return Schema({"type": "object"})


def _tried(document: dict[str, Any], syntax: Syntax | Tags) -> Schema:
    schema, lark = _read(document), Lark(Vocabulary())
    if error := _compile_error(f'start: "(" {arguments_of(schema, lark, syntax)}\n{lark}'):
        compile_schema(document)  # which can say more, if it fails too
        raise SchemaError(f"it cannot be enforced in this model's syntax: {error.splitlines()[0][:200]}")
    return schema


def _read(document: dict[str, Any]) -> Schema:
    schema = Schema(document)
    _check_lengths(schema)
    return schema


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
    for part in REGEX_PART.finditer(pattern):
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
        return _compile_error(as_json({**node, "$defs": stubs}))

    def is_same(other: str) -> bool:
        return bool(other) and _is_unsatisfiable(other) == _is_unsatisfiable(error)

    node = None
    candidates = [schema.root, *schema.defs.values()]
    while found := next((each for each in candidates if is_same(fails(each))), None):
        node, candidates = found, _needed(found) if _is_unsatisfiable(error) else list(found.children())
    if _is_unsatisfiable(error):
        return no_value(node or schema.root)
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
    writer = LarkWriter(schema, lark := Lark(Vocabulary()))
    if not writer.needs_lark(schema.root):
        return as_json(schema.standalone(schema.root))
    return f"start: {writer.write(schema.root)}\n{lark}"


def _answer(line: bytes) -> Compiled:
    try:
        wanted = msgspec.convert(json.loads(line), Wanted)
        return Compiled(compile_schema(wanted.answer or {}) if wanted.is_plain else _compile_reply(wanted))
    except _PartError as error:
        return Compiled(refusal=str(error), part=error.part)
    except SchemaError as error:
        return Compiled(refusal=str(error))
    except (MemoryError, RecursionError):
        return Compiled(refusal=TOO_COMPLEX)
    except ValueError as error:  # such as an `$id` that is no URI, or nesting too deep for llguidance's JSON reader
        return Compiled(refusal=f"{str(error)[:200]}.")


def main() -> None:
    """Answers each line of its input with a line. Past a limit, a signal ends it."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        answer = _answer(line)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(msgspec.to_builtins(answer)), flush=True)


if __name__ == "__main__":
    main()
