"""Schemas as they come: what each syntax's grammar allows, beside what the verifier passes."""

import json

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gnusnode.base.errors import BadRequest
from gnusnode.inference.model.messages import Tool
from gnusnode.inference.verifiers.checks.json_text import check_json
from tests.support.prompts import call, calls_in, job, prepared
from tests.support.schemas import (
    CONTAINERS,
    COUNT,
    LOOSE,
    NARROWED,
    PATTERNS,
    TEXT,
    matching,
    with_property,
)
from tests.support.templates import FORMATS

ROWS = [*LOOSE, *PATTERNS, *CONTAINERS]


@pytest.fixture(scope="module")
def models(using):
    return {name: using(source) for name, source in FORMATS.items()}


def required(model, parameters):
    tools = (Tool("t", "", parameters),)
    return prepared(model, job(tools=tools, tool_choice="required", parallel_tool_calls=False))


def passes(schema, value):
    return check_json(json.dumps({"p": value}), json.dumps(with_property(schema)))


@pytest.mark.parametrize(("schema", "good", "bad"), ROWS + NARROWED, ids=str)
def test_every_syntax_holds_a_schema_to_what_its_author_meant(models, player, schema, good, bad):
    for name, model in models.items():
        asked = required(model, with_property(schema))
        for value in good:
            answer = player.read(asked, asked.constraints.write("", [call("t", p=value)]))
            assert calls_in(answer) == [("t", {"p": value})], name
        for value in bad:
            written = asked.constraints.write("", [call("t", p=value)])
            assert not player.accepts(asked, written), (name, value)


@pytest.mark.parametrize(("schema", "good", "bad"), ROWS, ids=str)
def test_the_verifier_reads_a_schema_as_the_grammar_does(schema, good, bad):
    assert [value for value in good if not passes(schema, value).ok] == []
    assert [value for value in bad if not passes(schema, value).failure_kind] == []


@pytest.mark.parametrize(
    "name", ["date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid"]
)
def test_whatever_the_grammar_allows_for_a_format_has_that_format(models, player, name):
    schema = TEXT | {"format": name}
    asked = required(models["json"], with_property(schema))
    for seed in range(8):
        ((_, arguments),) = calls_in(player.improvise(asked, seed, '02-29T@.://::"}}'))
        assert passes(schema, arguments["p"]).ok, arguments


NUMBERS = [0, 0.05, 0.25, 1, 9, 9.5, 10, 19.99, 20, 100, -0.25, -1, -10, -19.99]
BOUNDS = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]


@settings(derandomize=True, deadline=None, max_examples=25)
@given(
    kind=st.sampled_from([{"type": "number"}, COUNT, COUNT | {"multipleOf": 5}]),
    bounds=st.dictionaries(st.sampled_from(BOUNDS), st.sampled_from(NUMBERS), max_size=2),
)
def test_a_range_allows_exactly_its_numbers(models, player, kind, bounds):
    schema = {"anyOf": [kind | bounds, {"type": "null"}]}
    valid = list(filter(jsonschema.Draft202012Validator(schema).is_valid, NUMBERS))
    asked = prepared(models["json"], job(schema=schema))
    allowed = [number for number in NUMBERS if player.accepts(asked, str(number))]
    assert allowed == valid


@pytest.mark.parametrize("name", FORMATS)
def test_the_names_of_arguments_keep_to_property_names(models, player, name):
    names = {"anyOf": [{"const": "first name"}, {"pattern": "^x"}]}
    asked = required(models[name], {"propertyNames": names, "additionalProperties": COUNT})
    arguments = {"first name": 1, "x1": 2}
    answer = player.read(asked, asked.constraints.write("", [call("t", **arguments)]))
    assert calls_in(answer) == [("t", arguments)]
    assert not player.accepts(asked, asked.constraints.write("", [call("t", y=1)]))


@pytest.mark.parametrize("parameters", [{"type": "dict"}, {"type": None, "properties": None}])
def test_a_tool_that_describes_no_arguments_gets_none(models, player, parameters):
    asked = required(models["json"], parameters)
    assert player.accepts(asked, asked.constraints.write("", [call("t")]))
    assert not player.accepts(asked, asked.constraints.write("", [call("t", a=1)]))


def test_a_whole_character_may_be_written_as_escapes_and_half_of_one_may_not(models, player):
    asked = prepared(models["json"], job(schema=TEXT))
    assert player.accepts(asked, json.dumps("é🦊"))
    assert not player.accepts(asked, json.dumps("\ud83e"))


def test_large_definitions_may_be_used_many_times(models, player):
    node = {"$ref": "#/$defs/node"}
    zone = {"anyOf": [{"$ref": "#/$defs/zone"}, {"type": "null"}]}
    kinds = [{"properties": {"kind": {"const": n}, "in": zone, "of": node}} for n in range(100)]
    definitions = {"node": {"anyOf": kinds}, "zone": {"enum": [f"z{n}" for n in range(600)]}}
    asked = prepared(models["json"], job(schema=node | {"$defs": definitions}))
    assert player.accepts(asked, '{"kind": 99, "of": {"kind": 0, "in": "z599"}}')


def chain(length, link):
    links = {str(n): link({"$ref": f"#/$defs/{n + 1}"}) for n in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): COUNT}}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (matching("^(a$"), r"\^\(a\$: a group is not closed"),
        (matching("[z-a]"), "runs backwards"),
        (matching("*a"), "nothing to repeat"),
        ({"type": "strnig"}, "the type strnig"),
        ({"$ref": "#/$defs/gone"}, "gone, where there is no schema"),
        (COUNT | {"minimum": 2, "maximum": 1}, "unsatisfiable"),
        (with_property({"$ref": "#"}), "unsatisfiable"),
        ({"items": {"const": "x"}, "minItems": 10_000}, "over 16384 characters"),
        ({"items": {"items": {"const": 1}, "minItems": 200}, "minItems": 200}, "over 16384"),
        ({"properties": {"rare": {"enum": ["a", "b" * 20_000]}}}, "over 16384"),
        (matching("a|(b{1000}){1000}"), "repeats written out"),
        (matching("(a)" + "".join(f"(\\{n}\\{n})" for n in range(1, 60))), "repeats written out"),
        ({"allOf": [{"anyOf": [{"minimum": n}, {"maximum": n}]} for n in range(40)]}, "too many"),
        ({"properties": {f"p{n}": {} for n in range(1000)}}, "900 optional"),
        (chain(400, lambda inner: {"items": inner}), "too deep"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_schema_that_is_wrong_or_would_take_unbounded_work_is_refused(models, schema, cause):
    with pytest.raises(BadRequest, match=f"^response_format .*{cause}"):
        prepared(models["json"], job(schema=schema))


def test_tools_are_bounded_together_even_where_the_prompt_does_not_show_their_schemas(models):
    tools = tuple(Tool(f"t{n}", "", with_property({"title": "a" * 100_000})) for n in range(3))
    with pytest.raises(BadRequest, match="parameters of all tools"):
        prepared(models["fallback"], job(tools=tools))


def test_patterns_are_bounded_together_and_a_repeated_one_counts_once(models):
    def schema(patterns):
        return {"properties": {f"p{n}": matching(each) for n, each in enumerate(patterns)}}

    assert prepared(models["json"], job(schema=schema(["a" * 1000] * 40))).request.grammar
    with pytest.raises(BadRequest, match="patterns may take"):
        prepared(models["json"], job(schema=schema("a" * (1000 + n) for n in range(40))))
