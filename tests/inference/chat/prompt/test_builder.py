"""Prompts and grammars, with the real tokenizer and the real grammar engine."""

import json
from dataclasses import replace

import pytest
from llguidance import LLMatcher

from gnusnode.base.errors import BadRequest
from gnusnode.base.tenants import Tenant
from gnusnode.inference.engine.decoding.grammar_cache import GrammarCache
from gnusnode.inference.model.messages import Message, Omitted, Tool, ToolCall
from tests.support.http_clients import TOOL_TEMPLATE
from tests.support.prompts import (
    ACME,
    CITY,
    ORDER,
    WEATHER,
    call,
    exchange,
    job,
    prepared,
    prompt_of,
)
from tests.support.templates import FORMATS
from tests.support.vocabularies import with_template

BOLT = Tenant("bolt", "private", bytes(32))
CALLED = exchange(call("get_weather", city="Oslo"))


@pytest.fixture(scope="module")
def accepts(model):
    tokenizer = GrammarCache(model).tokenizer()

    def check(grammar, text):
        matcher = LLMatcher(tokenizer, grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        tokens = model.tokenizer.encode(text, special=True)
        return matcher.consume_tokens(tokens) and matcher.is_accepting()

    return check


@pytest.fixture
def fits(model, accepts):
    def check(schema, value):
        return accepts(prepared(model, job(schema=schema)).request.grammar, json.dumps(value))

    return check


def test_an_enum_behind_two_refs_is_enforced(fits):
    schema = {"$ref": "#/$defs/a", "$defs": {"a": {"$ref": "#/$defs/b"}, "b": {"enum": ["x", "y"]}}}
    assert fits(schema, "x")
    assert not fits(schema, "z")


def test_only_listed_properties_are_written_unless_the_schema_asks_for_more(fits):
    extra = {"city": "Oslo", "mood": "grim"}
    assert not fits(CITY, extra)
    assert fits(CITY | {"additionalProperties": True}, extra)
    assert fits(CITY | {"required": ["city", "mood"]}, extra)
    assert fits({"allOf": [CITY, {"properties": {"mood": {"type": "string"}}}]}, extra)


@pytest.mark.parametrize(
    "beyond", [{"pattern": "(?<!a)$"}, {"not": {"const": "a"}}, {"format": "iri-reference"}]
)
def test_what_a_grammar_cannot_enforce_is_relaxed_and_the_rest_is_kept(fits, beyond):
    schema = {"type": "string", "maxLength": 2} | beyond
    assert fits(schema, "a")
    assert not fits(schema, "abc")


def test_a_remote_ref_is_refused_by_name(model):
    with pytest.raises(BadRequest, match=r"https://example\.invalid/a\.json.*fetched"):
        prepared(model, job(schema={"$ref": "https://example.invalid/a.json"}))


@pytest.mark.parametrize(
    ("whitespace", "good", "bad"),
    [
        ("spaced", '{"a": [1, 2]}', '{"a":[1,2]}'),
        ("compact", '{"a":[1,2]}', '{"a": [1, 2]}'),
        ("flexible", '{\n  "a": [1,2]\n}', "{" + " " * 50 + "}"),
    ],
)
def test_whitespace_follows_the_setting_and_is_bounded(model, accepts, whitespace, good, bad):
    model = replace(model, settings=replace(model.settings, json_whitespace=whitespace))
    grammar = prepared(model, job(schema={"type": "object"})).request.grammar
    assert accepts(grammar, good)
    assert not accepts(grammar, bad)
    assert not accepts(grammar, good + " ")


def test_the_call_format_is_learnt_from_a_template_that_knows_tools(model, accepts):
    native = with_template(model, TOOL_TEMPLATE)
    request = prepared(native, job(tools=(WEATHER,))).request
    call = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    assert json.dumps(CITY) in model.tokenizer.decode(request.prompt)
    for answer in "Hello.", call, f"One moment. {call}\n{call}":
        assert accepts(request.grammar, answer)
    assert not accepts(request.grammar, call.replace("city", "town"))
    assert not accepts(request.grammar, call.replace("get_weather", "fly"))


def test_a_template_that_knows_tools_writes_earlier_calls_and_results(model):
    asked = job("Weather?", *CALLED, tools=(WEATHER,))
    prompt = model.tokenizer.decode(
        prepared(with_template(model, TOOL_TEMPLATE), asked).request.prompt
    )
    assert prompt.endswith('{"city": "Oslo"}}\n</tool_call>\ntool\nSnow\nassistant\n')


def test_the_fallback_offers_a_used_tool_again_only_for_what_is_left_to_do(model):
    def offered(question, *later, choice="auto"):
        asked = job(question, *later, tools=(WEATHER, ORDER), tool_choice=choice)
        return prepared(model, asked).constraints.tools

    assert offered("Weather?", *CALLED) == ()
    assert offered("Weather? Where is my order?", *CALLED) == (ORDER,)
    assert offered("Weather in Oslo and Rome?", *CALLED) == (WEATHER,)
    assert offered("In Oslo and Rome?", *CALLED, *exchange(call("get_weather", city="Rome"))) == ()
    assert offered("In Oslo and Rome?", *exchange(call("get_weather", city="Oslo, Rome"))) == ()
    assert offered("Weather?", *CALLED, choice="required") == (ORDER,)
    assert offered("Weather?", *CALLED, Message("user", "And now?")) == (WEATHER, ORDER)


def test_requests_with_the_same_tools_share_a_prefix_that_holds_them(model):
    first, second = (
        model.tokenizer.decode(prepared(model, job(q, tools=(WEATHER, ORDER))).request.prompt)
        for q in ("What is the weather?", "Where is my order?")
    )
    assert "find_order" in first.partition("What")[0] == second.partition("Where")[0]


def test_a_family_ignores_the_question_and_differs_by_task_and_tenant(model):
    def family(asked, tenant=ACME, role="formatter"):
        return prepared(model, asked, tenant, role).request.topic.family

    assert family(job("a", schema=CITY)) == family(job("b", schema=CITY), role="code")
    others = [
        family(job(schema=CITY)),
        family(job(schema=CITY), BOLT),
        family(job(tools=(WEATHER,))),
        family(job("a", Message("system", "Be brief."))),
        family(job()),
        family(job(), role="code"),
    ]
    assert len(set(others)) == len(others)


@pytest.mark.parametrize("tool", ["add_to_cart", "ask_price", "track_order"])
def test_the_fallback_allows_the_usual_tokens_of_any_name(model, accepts, tool):
    grammar = prepared(model, job(tools=(WEATHER, Tool(tool, "", {})))).request.grammar
    assert accepts(grammar, f"The user wants to {tool}: {{}}")


@pytest.mark.parametrize("name", FORMATS)
def test_a_specialists_prompt_has_none_of_what_it_has_learnt(using, player, name):
    model, rules = using(FORMATS[name]), Message("system", "Be a weatherman.")
    pair = Tool("pair", "", {"properties": {"a": {"type": "number"}, "b": {"type": "number"}}})
    asked = replace(job(tools=(WEATHER, pair)), messages=(rules, Message("user", "Weather?")))
    omit = Omitted(rules.content, asked.tools)
    short = replace(job(), messages=(Message("system", "Task"), asked.messages[1]))
    assert prompt_of(model, asked, omit=omit) == prompt_of(model, short)
    assert "get_weather" in prompt_of(model, asked, omit=Omitted(rules.content, (WEATHER,)))
    assert "weatherman" in prompt_of(model, asked, omit=Omitted("Other rules.", asked.tools))
    taught = prepared(model, asked, omit=omit)
    written = taught.constraints.write("", [call("pair", b=2, a=1)])
    assert player.read(taught, written).calls[0].arguments == '{"a": 1, "b": 2}'
    assert player.read(taught, taught.constraints.write("Sunny.", [])).content == "Sunny."


def test_a_schema_is_shown_only_where_the_prompt_does_not_describe_it(model):
    schema = {"properties": {"cup_size": {"enum": ["small", "large"]}}}

    def shown(question, schema=schema, omit=None, **fields):
        return "fits this schema" in prompt_of(
            model, job(question, schema=schema, **fields), omit=omit
        )

    assert json.dumps(schema) in prompt_of(model, job("A latte.", schema=schema))
    assert shown("Give the cup size.")
    assert not shown("Give the cup size: small or large.")
    assert shown("Give the cup size: small or large.", schema | {"description": "Of coffee."})
    assert not shown("A latte.", {"type": "object"})
    assert not shown("A latte.", omit=Omitted())
    assert not shown("A latte.", tools=(WEATHER,))
    assert not shown("latte " * 900) and shown("latte " * 900, max_tokens=20)


def test_json_is_written_in_the_order_and_spacing_of_its_grammar(model, accepts):
    schema = {"properties": {"a": {"items": CITY | {"properties": {"n": {}, "city": {}}}}, "b": {}}}
    asked = prepared(model, job(schema=schema))
    written = asked.constraints.write('{"b":"\\u00e9","a":[{"city":"Oslo","n":1}]}', [])
    assert written == '{"a": [{"n": 1, "city": "Oslo"}], "b": "é"}'
    assert accepts(asked.request.grammar, written)


def test_the_lead_of_a_reply_is_in_neither_its_content_nor_its_tokens(using, player):
    asked = prepared(using(FORMATS["fallback"]), job(tools=(WEATHER,)), omit=Omitted())
    reply = player.read(asked, asked.constraints.write("Sunny.", []))
    assert b"".join(token.piece for token in reply.tokens) == b"Sunny."


def test_a_call_is_quoted_once_however_many_results_it_has(model):
    large = call("get_weather", city="Oslo " * 200)
    turns = (Message("assistant", "", (large,)), *[Message("tool", "", tool_call_id="1")] * 200)
    assert prompt_of(model, job("Weather?", *turns, tools=(WEATHER,))).count("Oslo") == 200


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": (Message("tool", "", tool_call_id="1"),) * 2000},
        {"messages": (Message("assistant", "", (ToolCall("1", "t", "{}"),) * 2000),)},
        {"messages": exchange(call("t", text="a" * 100_000))},
        {"tools": (Tool("t", "a" * 100_000, {}),)},
        {"template_args": {"note": "a" * 100_000}},
    ],
    ids=["results", "calls", "arguments", "tools", "template arguments"],
)
def test_a_hopeless_prompt_is_refused_before_it_is_tokenized(model, monkeypatch, fields):
    noting = with_template(model, "{{ note }}" + TOOL_TEMPLATE)
    monkeypatch.setattr(noting.template, "tokenize", None)
    with pytest.raises(BadRequest, match="the context holds 2048 tokens"):
        prepared(noting, replace(job(), **fields))


def test_no_more_of_a_prediction_is_tokenized_than_could_be_used(model, monkeypatch):
    lengths, encode = [], model.tokenizer.encode
    monkeypatch.setattr(
        model.tokenizer, "encode", lambda text, **k: lengths.append(len(text)) or encode(text, **k)
    )
    request = prepared(model, job(prediction="ab " * 600_000)).request
    assert len(request.prediction) == model.runtime.context
    assert max(lengths) <= 6 * model.runtime.context


def test_a_reply_to_a_result_cannot_say_the_nodes_instruction_back(model, accepts):
    asked = job("Weather?", *CALLED, tools=(WEATHER,))
    instruction = model.tokenizer.decode(prepared(model, asked).request.prompt).split("\n")[-3]
    grammar = prepared(model, asked).request.grammar
    assert instruction == "Answer in plain words."
    assert accepts(grammar, "The answer is snow.")
    for echo in instruction, f"Snow. {instruction}", "In plain words, snow.":
        assert not accepts(grammar, echo)
