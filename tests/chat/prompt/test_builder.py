"""Prompts and grammars, with the real tokenizer and the real grammar engine."""

import json
from dataclasses import replace

import pytest
from llguidance import LLMatcher

from gnusnode.chat.job import Job
from gnusnode.chat.prompt.builder import prepare
from gnusnode.chat.prompt.tool_format import native_format
from gnusnode.engine.decoding.grammar_cache import GrammarCache
from gnusnode.engine.request import SamplingParams
from gnusnode.errors import BadRequest
from gnusnode.model.messages import Message, Tool, ToolCall
from gnusnode.model.template import Template
from gnusnode.tenants import Tenant
from tests.support.http_clients import TOOL_TEMPLATE

ACME, BOLT = Tenant("acme", "private", bytes(32)), Tenant("bolt", "private", bytes(32))
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER, ORDER = Tool("get_weather", "Get the weather.", CITY), Tool("find_order", "Track it.", {})
CALLED = (
    Message("assistant", "", (ToolCall("1", "get_weather", '{"city": "Oslo"}'),)),
    Message("tool", "Snow", tool_call_id="1"),
)


def job(question="Hello", *later, **fields):
    return Job("id", SamplingParams(), (Message("user", question), *later), **fields)


def prepared(model, asked, tenant=ACME, role="formatter"):
    return prepare(asked, model, tenant, role=role)


def with_template(model, source):
    return replace(model, template=Template(source, model.tokenizer))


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
    "beyond", [{"pattern": "^(?!a)"}, {"not": {"const": "a"}}, {"format": "iri-reference"}]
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


def test_a_template_whose_calls_are_not_json_gets_our_format(model):
    source = TOOL_TEMPLATE.replace("arguments | tojson", "arguments | list | join(' ')")
    template = Template(source, model.tokenizer)
    assert template.knows_tools
    assert native_format(template, model.tokenizer, model.stop_tokens) is None


def test_a_tool_that_has_answered_is_not_offered_again_until_the_user_speaks(model):
    def offered(question, *later, choice="auto"):
        asked = job(question, *later, tools=(WEATHER, ORDER), tool_choice=choice)
        return prepared(model, asked).constraints.tools

    assert offered("Weather?", *CALLED) == ()
    assert offered("Weather? And where is my order?", *CALLED) == (ORDER,)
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


def test_retries_and_later_turns_are_one_conversation(model):
    def conversation(asked):
        return prepared(model, asked).request.conversation

    later = job("a", *CALLED, Message("user", "b"), max_tokens=9)
    assert conversation(job("a")) == conversation(later) != conversation(job("b"))
