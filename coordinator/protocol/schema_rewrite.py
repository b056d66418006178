"""Rewrites a user's JSON schema in the subset that llguidance enforces. What fits the result fits the original."""

import re
from collections.abc import Iterator
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from itertools import combinations
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

DEFS = "#/$defs/"
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
FLOAT_DIGITS = 15  # llguidance can misread a float that has more
KEYWORDS_OF = {
    "null": (),
    "boolean": (),
    "integer": (*BOUNDS, "multipleOf"),
    "number": (*BOUNDS, "multipleOf"),
    "string": ("minLength", "maxLength", "pattern", "format", "contentSchema"),
    "array": ("prefixItems", "items", "additionalItems", "minItems", "maxItems", "uniqueItems", "contains"),
    "object": (
        *("properties", "patternProperties", "additionalProperties", "propertyNames"),
        *("required", "minProperties", "maxProperties"),
    ),
}
_GENERAL = ("type", "const", "enum", "$ref", "allOf", "anyOf", "oneOf", "discriminator")
_ONE = ("items", "additionalItems", "additionalProperties", "propertyNames")  # keywords that hold subschemas
_LISTED = ("prefixItems", "allOf", "anyOf", "oneOf")
_NAMED = ("properties", "patternProperties")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_ENDLESS = 2**31  # no reply is so long, and llguidance cannot count much further

_CASES = "Write out each case under `anyOf`."
_UNENFORCED = {
    "uniqueItems": "Remove it (in pydantic, use a list in place of a set), and drop repeats from the reply.",
    "contains": "Put that item under `prefixItems`.",
    "not": "List what is allowed with `enum`, `pattern` or `anyOf`.",
    "if": _CASES,
    "dependencies": _CASES,
    "dependentRequired": _CASES,
    "dependentSchemas": _CASES,
    "unevaluatedItems": "Use `items`.",
    "unevaluatedProperties": "Use `additionalProperties`.",
    "contentSchema": "Give the property that schema itself (in pydantic, drop `Json`), or remove it.",
    "$dynamicRef": "Use `$ref`.",
    "$recursiveRef": "Use `$ref`.",
}

_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_ANY_STRING = ("binary", "password", "path", "file-path", "directory-path", "new-path")
_UUID = "^[0-9a-f]{{8}}-[0-9a-f]{{4}}-{}[0-9a-f]{{3}}-[89ab][0-9a-f]{{3}}-[0-9a-f]{{12}}$"
_BASE64 = "^(?:{0}{{4}})*(?:{0}[AQgw]==|{0}{{2}}[AEIMQUYcgkosw048]=)?$"
_FORMAT_AS: dict[str, dict[str, Any]] = {  # those that pydantic adds
    **{f"uuid{version}": {"pattern": _UUID.format(version)} for version in range(1, 9)},
    "base64": {"pattern": _BASE64.format("[A-Za-z0-9+/]")},
    "base64url": {"pattern": _BASE64.format("[A-Za-z0-9_-]")},
    "fraction": {"pattern": "^-?[0-9]+(?:/[1-9][0-9]*)?$"},
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
}

# pydantic 2.12 writes a Decimal with look-aheads, which no finite automaton in llguidance has.
_DECIMAL = re.compile(
    re.escape(r"^(?!^[-+.]*$)[+-]?0*")
    + r"(?:\\d\*\\\.\?\\d(?:\*|\{0,(?P<only_places>\d+)\}0\*)\$"
    + r"|\(\?:\\d\{0,(?P<whole>\d+)\}\|\(\?=\[\\d\.\]\{1,\d+\}0\*\$\)"
    + r"\\d(?:\*\\\.\\d\*|\{0,\d+\}\\\.\\d\{0,(?P<places>\d+)\})0\*\$\))"
)


class SchemaError(Exception):
    """Its text says what is wrong, where, and what to do."""


class Node(dict[str, Any]):
    """A subschema, with its location in the user's schema as a JSON pointer."""

    def __init__(self, pointer: str, keywords: dict[str, Any]) -> None:
        super().__init__(keywords)
        self.pointer = pointer

    @property
    def types(self) -> list[str]:
        named = self.get("type", list(KEYWORDS_OF))
        return [named] if isinstance(named, str) else list(named)

    def children(self) -> Iterator["Node"]:
        yield from (self[keyword] for keyword in _ONE if keyword in self)
        yield from (child for keyword in _LISTED for child in self.get(keyword, ()))
        yield from (child for keyword in _NAMED for child in self.get(keyword, {}).values())

    def walk(self) -> Iterator["Node"]:
        """Itself and all below it, the deepest first, without following `$ref`."""
        for child in self.children():
            yield from child.walk()
        yield self

    def cannot_enforce(self, keyword: str, advice: str) -> SchemaError:
        return SchemaError(f"`{keyword}` at `{self.pointer[-200:]}` cannot be enforced. {advice}")

    def invalid(self, keyword: str, wanted: str) -> SchemaError:
        return SchemaError(f"`{keyword}` at `{self.pointer[-200:]}` must be {wanted}.")


def nothing(pointer: str) -> Node:
    """The schema `false`."""
    return Node(pointer, {"enum": []})


def type_of(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        return "integer"
    names = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}
    return names.get(type(value), "object")


class Schema:
    """`root` and `defs` have no annotations, and every `$ref` is a key of `defs`."""

    def __init__(self, document: dict[str, Any]) -> None:
        self.defs: dict[str, Node] = {}
        self._resources: dict[str, tuple[Any, str, str]] = {}  # by URI: a subschema, its pointer and its base URI
        self._refs: dict[str, str] = {}  # by pointer
        self._unread: list[tuple[Any, str, str]] = []
        self._tagged: dict[tuple[str, str], str] = {}
        self._index(document, "#", "")
        self.root = self._read(document, "#", "")
        for raw, pointer, base in self._unread:  # grows meanwhile
            self.defs[self._refs[pointer]] = self._read(raw, pointer, base)
        for node in list(self.nodes()):
            self._apply_discriminator(node)
            self._apply_property_names(node)
        for node in list(self.nodes()):
            if "oneOf" in node and "anyOf" not in node and self._exclusive(node["oneOf"]):
                node["anyOf"] = node.pop("oneOf")

    def nodes(self) -> Iterator[Node]:
        for top in (*reversed(self.defs.values()), self.root):
            yield from top.walk()

    def standalone(self, node: Node) -> dict[str, Any]:
        """The node with the definitions that it needs."""
        needed: dict[str, Node] = {}
        tops = [node]
        for top in tops:
            for ref in (each["$ref"] for each in top.walk() if "$ref" in each):
                if (name := ref.removeprefix(DEFS)) not in needed:
                    needed[name] = self.defs[ref]
                    tops.append(self.defs[ref])
        return {**node, "$defs": needed} if needed else dict(node)

    def _index(self, raw: Any, pointer: str, base: str) -> None:
        if isinstance(raw, dict):
            outer, base = base, _base(raw, base)
            if pointer == "#" or base != outer:
                self._resources[base] = raw, pointer, outer
            for anchor in (raw.get("$anchor"), urldefrag(_id(raw)).fragment):
                if anchor and isinstance(anchor, str):
                    self._resources[f"{base}#{anchor}"] = raw, pointer, outer
        for key, value in raw.items() if isinstance(raw, dict) else enumerate(raw):
            if isinstance(value, dict | list):
                self._index(value, _below(pointer, key), base)

    def _refer(self, node: Node, base: str) -> str:
        """The key in `defs` for the node's `$ref`, whose target is read later."""
        if not isinstance(ref := node["$ref"], str):
            raise node.invalid("$ref", "a string")
        uri, fragment = (base, ref[1:]) if ref.startswith("#") else urldefrag(urljoin(base, ref))
        try:
            if fragment and not fragment.startswith("/"):
                raw, pointer, base = self._resources[f"{uri}#{fragment}"]
            else:
                raw, pointer, base = self._resources[uri]
                for part in unquote(fragment).split("/")[1:]:
                    key = int(part) if isinstance(raw, list) else part.replace("~1", "/").replace("~0", "~")
                    raw, pointer, base = raw[key], _below(pointer, key), _base(raw, base)
        except (LookupError, TypeError, ValueError):
            advice = f"The schema has no {ref[:200]!r}, and none is fetched. Put it under `$defs`."
            raise node.cannot_enforce("$ref", advice) from None
        if pointer not in self._refs:
            self._refs[pointer] = f"{DEFS}{len(self._refs)}"
            self._unread.append((raw, pointer, base))
        return self._refs[pointer]

    def _read(self, raw: Any, pointer: str, base: str) -> Node:
        if isinstance(raw, bool):
            return Node(pointer, {}) if raw else nothing(pointer)
        if not isinstance(raw, dict):
            raise SchemaError(f"`{pointer[-200:]}` must be a schema: an object, true or false.")
        node, base = _enforced(Node(pointer, raw)), _base(raw, base)
        for keyword, value in node.items():
            below = _below(pointer, keyword)
            if keyword in _ONE:
                node[keyword] = self._read(value, below, base)
            elif keyword in _LISTED:
                node[keyword] = [self._read(each, _below(below, n), base) for n, each in enumerate(value)]
            elif keyword in _NAMED:
                node[keyword] = {name: self._read(each, _below(below, name), base) for name, each in value.items()}
        if "$ref" in node:
            node["$ref"] = self._refer(node, base)
        if "format" in node and node["format"] not in _FORMATS:
            self._replace_format(node)
        if list(node) == ["allOf"] and len(node["allOf"]) == 1:
            return next(node.children())
        return node

    def _replace_format(self, node: Node) -> None:
        name = node.pop("format")
        if name in _FORMAT_AS:
            node["allOf"] = [*node.get("allOf", ()), self._read(_FORMAT_AS[name], node.pointer, "")]
        elif name not in _ANY_STRING:
            advice = f"Replace {name[:40]!r} with a `pattern` (in pydantic, use `str`), or use {', '.join(_FORMATS)}."
            raise node.cannot_enforce("format", advice)

    def _apply_discriminator(self, node: Node) -> None:
        """pydantic leaves a tag that has a default out of `required`, yet cannot read the union without it."""
        discriminator = node.pop("discriminator", None)
        tag = discriminator.get("propertyName") if isinstance(discriminator, dict) else None
        if isinstance(tag, str) and ("oneOf" in node or "anyOf" in node):
            node.update(self._requiring(node, tag))

    def _requiring(self, node: Node, tag: str) -> Node:
        """A copy, since other places may use the node with no need of the tag."""
        self._apply_discriminator(node)
        self._apply_property_names(node)
        copy = Node(node.pointer, node)
        if "$ref" in node:
            if (key := (node["$ref"], tag)) not in self._tagged:
                self._tagged[key] = f"{DEFS}tagged{len(self._tagged)}"
                self.defs[self._tagged[key]] = nothing(node.pointer)  # for a union that is a member of itself
                self.defs[self._tagged[key]] = self._requiring(self.defs[node["$ref"]], tag)
            copy["$ref"] = self._tagged[key]
        elif unions := [keyword for keyword in ("oneOf", "anyOf") if keyword in node]:
            copy[unions[0]] = [self._requiring(member, tag) for member in node[unions[0]]]
        elif tag not in node.get("required", ()):
            copy["required"] = [*node.get("required", ()), tag]
        return copy

    def _apply_property_names(self, node: Node) -> None:
        """As pydantic writes the keys of a dict."""
        if (names := node.pop("propertyNames", None)) is None:
            return
        names = self.defs[names["$ref"]] if list(names) == ["$ref"] else names
        rule = {key: value for key, value in names.items() if (key, value) != ("type", "string")}
        if list(rule) == ["allOf"] and len(rule["allOf"]) == 1:
            rule = rule["allOf"][0]
        if not rule:
            return
        if "properties" in node or "patternProperties" in node:
            raise node.cannot_enforce("propertyNames", "Use it without `properties` and `patternProperties`.")
        values, listed = node.get("additionalProperties", Node(node.pointer, {})), _values(names)
        if listed is not None and len(rule) == 1 and all(isinstance(name, str) for name in listed):
            node["properties"] = dict.fromkeys(listed, values)
        elif list(rule) == ["pattern"] or rule == {"format": "uuid"}:
            node["patternProperties"] = {rule.get("pattern", _UUID.format("[1-8]")): values}
        elif rule.keys() <= {"minLength", "maxLength"}:
            node["patternProperties"] = {f"^(?s:.){{{rule.get('minLength', 0)},{rule.get('maxLength', '')}}}$": values}
        else:
            raise node.cannot_enforce("propertyNames", "Give it only an `enum` of strings, a `pattern`, or lengths.")
        node["additionalProperties"] = nothing(node.pointer)

    def _exclusive(self, members: list[Node]) -> bool:
        return all(self._disjoint(first, second, frozenset()) for first, second in combinations(members, 2))

    def _disjoint(self, first: Node, second: Node, open: frozenset[tuple[int, int]]) -> bool:
        """Whether it is sure that no value fits both. `open` are the pairs that are being compared already."""
        if (pair := (id(first), id(second))) in open:
            return False
        open |= {pair}
        if not _kinds(first) & _kinds(second):
            return True
        if (ours := _values(first)) is not None and (theirs := _values(second)) is not None:
            return not any(value in theirs for value in ours)
        if _kinds(first) & _kinds(second) == {"object"}:
            names = [*first.get("required", ()), *second.get("required", ())]
            if any(self._disjoint(_property(first, name), _property(second, name), open) for name in names):
                return True
        for one, other in ((first, second), (second, first)):
            if "$ref" in one:
                return self._disjoint(self.defs[one["$ref"]], other, open)
            if members := one.get("oneOf") or one.get("anyOf"):
                return all(self._disjoint(member, other, open) for member in members)
        return False


def _enforced(node: Node) -> Node:
    """The keywords that constrain its types, checked for form, and spelled as in the 2020-12 draft."""
    named = node.get("type", [])
    if not isinstance(named, str | list) or not all(
        isinstance(name, str) and name in KEYWORDS_OF for name in node.types
    ):
        raise node.invalid("type", f"one of {', '.join(KEYWORDS_OF)}, or a list of them")
    typed = {keyword for keywords in KEYWORDS_OF.values() for keyword in keywords}
    wanted = {*_GENERAL, *(_UNENFORCED.keys() - typed), *(key for name in node.types for key in KEYWORDS_OF[name])}
    node = Node(node.pointer, {keyword: value for keyword, value in node.items() if keyword in wanted})
    if isinstance(node.get("items"), list):
        node["prefixItems"], node["items"] = node["items"], node.get("additionalItems", True)
    node.pop("additionalItems", None)
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)
    for keyword, value in list(node.items()):
        _check_form(node, keyword, value)
        if keyword in _COUNTS:
            node[keyword] = int(value)
            if keyword.startswith("max") and value >= _ENDLESS:
                del node[keyword]
    _shorten_bounds(node)
    if not node.get("uniqueItems") or node.get("maxItems", 2) < 2:
        node.pop("uniqueItems", None)
    if keyword := next((keyword for keyword in node if keyword in _UNENFORCED), ""):
        raise node.cannot_enforce(keyword, _UNENFORCED[keyword])
    if decimal := _DECIMAL.fullmatch(node.get("pattern", "")):
        node["pattern"] = _decimal_pattern(decimal)
    return node


def _shorten_bounds(node: Node) -> None:
    """Rounds long fractions towards the inside of the range, so that no number outside it gets through."""
    only = node.get("minimum")
    if isinstance(only, float) and node == {"type": "number", "minimum": only, "maximum": only}:
        node["const"] = node.pop("minimum")
        del node["maximum"]
    for keyword in node.keys() & BOUNDS:
        if type_of(node[keyword]) == "number":
            inward = Context(FLOAT_DIGITS, ROUND_CEILING if keyword.endswith("inimum") else ROUND_FLOOR)
            node[keyword] = float(inward.create_decimal(repr(node[keyword])))


def _check_form(node: Node, keyword: str, value: Any) -> None:
    kind = type_of(value)
    if keyword in (*_LISTED, "enum") and kind != "array":
        raise node.invalid(keyword, "an array")
    if keyword in _NAMED and kind != "object":
        raise node.invalid(keyword, "an object")
    if keyword in ("pattern", "format") and kind != "string":
        raise node.invalid(keyword, "a string")
    if keyword == "required" and not (kind == "array" and all(isinstance(name, str) for name in value)):
        raise node.invalid(keyword, "an array of names")
    if keyword in _COUNTS and not (kind == "integer" and value >= 0):
        raise node.invalid(keyword, "a whole number, 0 or more")
    if keyword in KEYWORDS_OF["number"] and kind not in ("integer", "number"):
        raise node.invalid(keyword, "a number")
    if keyword == "multipleOf" and value <= 0:
        raise node.invalid(keyword, "above 0")


def _decimal_pattern(decimal: re.Match[str]) -> str:
    def number(whole: int | None, places: int | None) -> str:
        integer = "0" if whole == 0 else f"(?:0|[1-9][0-9]{{0,{'' if whole is None else whole - 1}}})"
        return integer if places == 0 else rf"{integer}(?:\.[0-9]{{1,{places or ''}}})?"

    whole, places, only_places = (int(n) if n else None for n in decimal.group("whole", "places", "only_places"))
    if whole is None or places is not None:
        return f"^-?{number(whole, only_places if whole is None else places)}$"
    return f"^-?(?:{'|'.join(number(count, whole - count) for count in range(whole + 1))})$"  # `max_digits` alone


def _values(node: Node) -> list[Any] | None:
    return [node["const"]] if "const" in node else node.get("enum")


def _kinds(node: Node) -> set[str]:
    """The types that its values may have, with an integer counted as a number."""
    values = _values(node)
    return {name.replace("integer", "number") for name in (node.types if values is None else map(type_of, values))}


def _property(node: Node, name: str) -> Node:
    """A schema that the property fits, if the node has it."""
    anything = Node(node.pointer, {})
    other = anything if "patternProperties" in node else node.get("additionalProperties", anything)
    found: Node = node.get("properties", {}).get(name, other)
    return found


def _id(raw: Any) -> str:
    named = raw.get("$id") if isinstance(raw, dict) else None
    return named if isinstance(named, str) else ""


def _base(raw: Any, outer: str) -> str:
    named = urldefrag(_id(raw)).url
    return urljoin(outer, named) if named else outer


def _below(pointer: str, key: object) -> str:
    return f"{pointer}/{str(key).replace('~', '~0').replace('/', '~1')}"
