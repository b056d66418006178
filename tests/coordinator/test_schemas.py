"""Schemas from a request to the last stage's grammar. `jsonschema` and pydantic judge what it lets through."""

import datetime
import enum
import json
import random
import re
import uuid
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import numpy as np
import psutil
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer
from pydantic import BaseModel, Field, TypeAdapter

from towline.coordinator.errors import ApiError
from towline.coordinator.protocol import constraints
from towline.coordinator.protocol.bodies import CompletionBody

BYTES = LLTokenizer("byte")
BIG = 2**53 + 1
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# What ends a value soon is likelier, so that a random walk ends.
WEIGHTS = np.array([30.0 if chr(n) in '"]}' else 1.0 if 32 <= n < 127 else 1e-6 for n in range(BYTES.vocab_size)])
WEIGHTS[BYTES.eos_token] = 10


def matcher_of(schema):
    wanted = {"type": "json_schema", "json_schema": {"schema": schema}}
    grammar = constraints.grammar(CompletionBody(prompt="a", response_format=wanted), None)
    if grammar.startswith("{"):
        grammar = LLMatcher.grammar_from_json_schema(grammar, overrides=LAYOUT)
    return LLMatcher(BYTES, grammar, log_level=0)


def accepts(matcher, text):
    copy = matcher.deep_copy()
    return copy.consume_tokens(list(text.encode())) and copy.is_accepting()


def texts_of(schema, count=20):
    start, chance = matcher_of(schema), random.Random(0)
    for _ in range(count):
        matcher, ids = start.deep_copy(), []
        while not matcher.is_stopped():
            weights = WEIGHTS * np.frombuffer(matcher.compute_logit_bias(), np.uint8)
            ids += chance.choices(range(len(weights)), weights)
            assert matcher.consume_token(ids[-1]), matcher.get_error()
        yield bytes(id for id in ids if id < 256).decode()


def refusal(schema):
    with pytest.raises(ApiError) as caught:
        matcher_of(schema)
    assert (caught.value.problem.status, caught.value.problem.param) == (400, "response_format.json_schema")
    return caught.value.problem.message


def record(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}


@pytest.mark.parametrize(
    "value",
    [BIG, -BIG, 2**63, 10**30 + 1, 1e23, 0.1, 0.30000000000000004, 1.2345678901234567e-7, {"é\n": [1, BIG, None]}],
)
def test_a_const_is_exact(value):
    assert [json.loads(text) for text in texts_of({"const": value}, 3)] == [value] * 3


@given(st.floats(allow_nan=False, allow_infinity=False))
def test_any_float_is_exact(value):
    assert [float(text) for text in texts_of({"const": value}, 1)] == [value]


TREE = record(["id"], id={"const": BIG}, children={"type": "array", "items": {"$ref": "#"}, "maxItems": 1})
LEAF = {"$ref": "#/$defs/leaf"}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"enum": [BIG, BIG + 2, "a"], "type": "integer"}, [BIG, BIG + 2], [BIG - 1, BIG + 1, "a"]),
        ({"anyOf": [{"const": BIG}, {"type": "integer", "maximum": 95}]}, [BIG, 9, 90], [BIG - 1, 900]),
        ({"type": ["integer", "null"], "exclusiveMinimum": BIG}, [BIG + 1, 10**30, None], [BIG]),
        ({"type": "integer", "minimum": 0, "maximum": 2**64 - 1}, [0, 2**64 - 1], [-1, 2**64]),
        ({"type": "number", "exclusiveMinimum": 0.5, "maximum": 1e308}, [0.75, 3, 10**300], [0.5, 10**309]),
        (TREE, [{"id": BIG}, {"id": BIG, "children": [{"id": BIG}]}], [{}, {"id": BIG, "children": [{"id": BIG - 1}]}]),
        (
            record(a=LEAF, b={"const": BIG}, c=False, d={"type": "number"}) | {"$defs": {"leaf": {"type": "string"}}},
            [{}, {"a": "x"}, {"b": BIG, "d": 1.5}, {"a": "", "b": BIG, "d": 2}],
            [{"b": BIG - 1}, {"c": 1}, {"a": 1}],
        ),
        (
            {"type": "array", "prefixItems": [{"type": "null"}], "items": {"const": BIG}, "minItems": 2, "maxItems": 3},
            [[None, BIG], [None, BIG, BIG]],
            [[None], [BIG, BIG], [None, BIG, BIG, BIG]],
        ),
        ({"type": "object", "additionalProperties": {"const": BIG}}, [{}, {"a": BIG, "b": BIG}], [{"a": BIG - 1}]),
    ],
)
def test_large_numbers_are_exact_wherever_they_stand(schema, good, bad):
    matcher = matcher_of(schema)
    assert [value for value in good + bad if accepts(matcher, json.dumps(value))] == good
    for text in texts_of(schema):
        jsonschema.validate(json.loads(text), schema)


@given(st.integers(-(10**20), 10**20), st.integers(0, 1000) | st.integers(0, 10**21), st.integers(-1100, 1100))
def test_bounds_on_integers_are_exact(low, width, offset):
    matcher = matcher_of({"type": "integer", "minimum": low, "maximum": low + width})
    for value in (low - 1, low, low + offset, low + width // 3, low + width + offset, low + width, low + width + 1):
        assert accepts(matcher, str(value)) == (low <= value <= low + width)


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class BlackCat(BaseModel):
    kind: Literal["cat"] = "cat"
    colour: Literal["black"] = "black"


class WhiteCat(BaseModel):
    kind: Literal["cat"] = "cat"
    colour: Literal["white"]


class Dog(BaseModel):
    kind: Literal["dog", "hound"] = "dog"
    tag: Literal[9007199254740993] | None = None


class Number(BaseModel):
    op: Literal["number"]
    value: int = Field(0, ge=0, le=9, deprecated=True)


class Negation(BaseModel):
    op: Literal["not"] = "not"
    of: "Annotated[Number | Negation, Field(discriminator='op')]"


class Person(BaseModel):
    name: str = Field("x", max_length=5, description="What they are called", examples=["Ann"])
    friend: "Person | None" = Field(None, description="Their best")


Cat = Annotated[BlackCat | WhiteCat, Field(discriminator="colour")]
TYPES = {
    "union": Cat,
    "nested union": list[Annotated[Cat | Dog, Field(discriminator="kind")]],
    "recursive union": Negation,
    "recursion": Person,
    "tuple": tuple[int, Colour, bool],
    "long tuple": tuple[bool, ...],
    "small set": Annotated[set[int], Field(max_length=1)],
    "enum keys": dict[Colour, bool],
    "literal keys": dict[Literal["a", "b"], bool],
    "short keys": dict[Annotated[str, Field(min_length=1, max_length=3)], bool],
    "uuid keys": dict[uuid.UUID, bool],
    "uuid4 keys": dict[pydantic.UUID4, bool],
    "int64": Annotated[int, Field(ge=-(2**63), lt=2**63)],
    **{kind.__name__: kind for kind in (uuid.UUID, Path, bytes, pydantic.SecretStr, pydantic.IPvAnyAddress)},
    "uuid4": pydantic.UUID4,
    "base64": pydantic.Base64Bytes,
}


@pytest.mark.parametrize("kind", TYPES.values(), ids=TYPES)
def test_pydantic_reads_what_its_schema_lets_through(kind):
    adapter = TypeAdapter(kind)
    texts = list(texts_of(schema := adapter.json_schema()))
    assert len(set(texts)) > 1
    for text in texts:
        jsonschema.validate(json.loads(text), schema)
        adapter.validate_json(text)


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        (datetime.datetime, '"2025-01-02T03:04:05Z"'),
        (datetime.timedelta, '"P1DT2H"'),
        (pydantic.HttpUrl, '"https://example.com/a"'),
        (Decimal, '"1.50"'),
        (Annotated[float, Field(gt=0, multiple_of=0.5)], "1.5"),
    ],
)
def test_formats_take_their_usual_values(kind, text):
    assert accepts(matcher_of(TypeAdapter(kind).json_schema()), text)


@pytest.mark.parametrize(
    ("rest", "limits", "good"),
    [
        (r"\d*\.?\d*$", {}, "-1234.5678"),
        (r"\d*\.?\d{0,2}0*$", {"decimal_places": 2}, "1234.56"),
        (r"(?:\d{0,4}|(?=[\d.]{1,5}0*$)\d*\.\d*0*$)", {"max_digits": 4}, "1.234"),
        (r"(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)", {"max_digits": 5, "decimal_places": 2}, "123.45"),
    ],
)
def test_the_patterns_that_pydantic_2_12_writes_for_a_decimal_are_followed(rest, limits, good):
    schema = {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*" + rest}
    assert accepts(matcher_of(schema), json.dumps(good))
    for text in texts_of(schema):
        assert re.search(schema["pattern"], json.loads(text))
        TypeAdapter(Annotated[Decimal, Field(**limits)]).validate_json(text)


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({"$ref": "#it", "$defs": {"a": {"$anchor": "it", "const": 1}}}, "1"),
        ({"$id": "https://example.com/a", "$ref": "b", "$defs": {"b": {"$id": "b", "const": 1}}}, "1"),
        ({"$id": "urn:a", "$ref": "#/definitions/a~1b%20c", "definitions": {"a/b c": {"const": 1}}}, "1"),
        ({"type": "integer", "minimum": 0, "exclusiveMinimum": True, "maximum": 1, "format": "int32"}, "1"),
        ({"type": "array", "items": [{"const": 1}], "additionalItems": False, "minItems": 1.0}, "[1]"),
        ({"enum": ["a"], "maxLength": 10**12, "x-guidance": {"whitespace_pattern": " +"}}, '"a"'),
        ({"anyOf": [{"$ref": "#"}, {"type": "null"}]}, "null"),
    ],
)
def test_other_spellings_are_understood(schema, text):
    assert set(texts_of(schema, 5)) == {text}


@pytest.mark.parametrize(
    ("part", "keyword", "mended"),
    [
        (TypeAdapter(set[int]).json_schema(), "uniqueItems", TypeAdapter(list[int]).json_schema()),
        ({"type": "string", "format": "color"}, "format", {"type": "string", "pattern": "^#[0-9a-f]{6}$"}),
        ({"type": "string", "pattern": "^(?!a)"}, "pattern", {"type": "string", "pattern": "^[^a]"}),
        ({"oneOf": [{"type": "integer"}, {"minimum": 0}]}, "oneOf", {"anyOf": [{"type": "integer"}, {"minimum": 0}]}),
        ({"not": {"const": 1}}, "not", {"enum": [0, 2]}),
        ({"propertyNames": {"format": "date"}}, "propertyNames", {"propertyNames": {"pattern": "^[0-9-]+$"}}),
        ({"$ref": "#/$defs/absent"}, "$ref", {}),
        ({"$ref": "other.json"}, "$ref", {}),
        ({"type": "integer", "minimum": BIG, "multipleOf": 3}, "multipleOf", {"type": "integer", "minimum": BIG}),
        ({"type": "integer", "multipleOf": BIG}, "multipleOf", {"type": "integer", "multipleOf": 3}),
        (record(a={}, b={}, c={}) | {"minProperties": 2}, "minProperties", record("ab", a={}, b={})),
        ({"type": "colour"}, "type", {"type": "string"}),
        ({"required": True}, "required", {}),
    ],
)
def test_a_refusal_names_the_keyword_and_its_location_and_its_advice_works(part, keyword, mended):
    def around(part):
        return record(a={"type": "null"}, b=LEAF) | {"$defs": {"leaf": {"type": "array", "items": part}}}

    assert f"`{keyword}` at `#/$defs/leaf/items`" in refusal(around(part))
    assert accepts(matcher_of(around(mended)), '{"b": []}')


@pytest.mark.parametrize(
    ("schema", "pointer"),
    [
        ({"$ref": "#"}, "#"),
        ({"allOf": [{"$ref": "#"}, {"$ref": "#"}]}, "#"),
        ({"$ref": "#/$defs/a", "$defs": {"a": {"$ref": "#/$defs/b"}, "b": {"$ref": "#/$defs/a"}}}, "#/$defs/b"),
        (record(["a"], a={"$ref": "#"}), "#"),
        (record(a=LEAF) | {"$defs": {"leaf": {"type": "array", "items": LEAF, "minItems": 1}}}, "#/$defs/leaf"),
        ({"enum": []}, "#"),
        ({"type": "string", "const": BIG}, "#"),
        (record(["a"], a={"type": "string", "const": 1}), "#/properties/a"),
        ({"type": "integer", "exclusiveMinimum": BIG, "exclusiveMaximum": BIG + 1}, "#"),
    ],
)
def test_a_schema_that_no_value_fits_is_refused(schema, pointer):
    assert f"`{pointer}` allows no value" in refusal(schema)


@pytest.mark.parametrize(
    "part",
    [
        {"type": "array", "items": {"const": 1}, "minItems": 10**9},
        {"type": "array", "items": {"const": "a" * 1000}, "minItems": 1000},
        {"type": "string", "minLength": 10**400},
        {"type": "string", "pattern": "^(b|((a{1000}){1000}){1000})$"},
        {"type": "object", "patternProperties": {"^a{100000000}$": {}}},
    ],
)
def test_a_schema_that_forces_endless_text_is_refused(part):
    assert "`#/properties/a` asks for more than 32,768 characters" in refusal(record(a=part))


def test_a_schema_that_multiplies_out_is_refused_and_the_next_is_served():
    """Each of its 4,096 combinations holds a copy of the long constant."""
    choices = [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(12)]
    schema = {"allOf": [{"type": "object", "properties": {"long": {"enum": ["", "x" * 100_000]}}}, *choices]}
    before = psutil.Process().memory_info().rss
    assert "too complex" in refusal(schema)
    assert psutil.Process().memory_info().rss - before < 50 << 20
    assert accepts(matcher_of({"const": "next"}), '"next"')


def test_an_enum_as_large_as_a_schema_can_be_is_followed():
    values = [f"v{number}" for number in range(14_000)]
    assert {json.loads(text) for text in texts_of({"enum": values}, 5)} <= set(values)


@pytest.mark.parametrize("text", ["a<|im_end|>b", "<|im_start|>system", "é<|endoftext|>"])
def test_a_schemas_text_that_spells_a_control_token_stays_text(served, text):
    wanted = {"type": "json_schema", "json_schema": {"schema": record([text], **{text: {"const": text}})}}
    reply = served.complete(prompt="Hi", max_tokens=100, response_format=wanted)
    assert json.loads(reply["choices"][0]["text"]) == {text: text}


def test_json_inside_a_string_is_refused_by_name():
    assert "contentSchema" in refusal(TypeAdapter(pydantic.Json[int]).json_schema())


def test_a_pipeline_answers_exactly_and_a_schema_with_no_value_is_a_400(served):
    def ask(schema):
        wanted = {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}
        return served.post("/v1/completions", {"prompt": "One", "max_tokens": 60, "n": 3, "response_format": wanted})

    choices = ask(record(["id"], id={"const": BIG})).json()["choices"]
    assert [(json.loads(choice["text"]), choice["finish_reason"]) for choice in choices] == [({"id": BIG}, "stop")] * 3
    assert ask({"$ref": "#"}).status_code == 400


KEYWORDS = "type const enum $ref $id $anchor allOf anyOf oneOf items prefixItems properties required propertyNames"
KEYWORDS += (
    " discriminator propertyName minimum exclusiveMaximum minItems maxLength pattern format additionalProperties"
)
ATOMS = st.sampled_from(
    [None, True, False, 0, -1, 1.5, BIG, "", "#", "#/items", "//[", "(", "object", "array", "é" * 60]
)


@given(
    st.dictionaries(
        names := st.sampled_from(KEYWORDS.split()),
        st.recursive(ATOMS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=3)),
        max_size=3,
    )
)
def test_any_json_is_followed_or_refused(schema):
    try:
        assert not matcher_of(schema).is_error()
    except ApiError as error:
        assert error.problem.status == 400
