"""Each format of calls, from its template to the JSON that a client gets."""

import json

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gnusnode.inference.chat.prompt.builder import tool_format_name
from gnusnode.inference.model.messages import Message, Tool, ToolCall
from tests.support import templates
from tests.support.prompts import (
    CITY,
    ORDER,
    WEATHER,
    call,
    calls_in,
    exchange,
    job,
    prepared,
    prompt_of,
)
from tests.support.templates import FORMATS

STOP = {"type": "object", "properties": {"at": {"type": "string"}, "wait": {"type": "boolean"}}}
TRIP = Tool(
    "get",  # the start of another tool's name
    "",
    {
        "properties": {
            "to": {"type": "string"},
            "seats": {"type": "integer", "minimum": 1, "maximum": 9},
            "class": {"enum": ["first", "first plus", 2]},
            "pet: name": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            "stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}, "maxItems": 2},
            "return": {"type": "boolean"},
        },
        "required": ["to", "seats"],
        "$defs": {"stop": STOP | {"required": ["at"]}},
    },
)
TOOLS = (TRIP, WEATHER, ORDER)
ARGUMENTS = {"seats": 2, "stops": [{"at": "Ås", "wait": True}], "to": "7", "pet: name": None}
AS_MODELS_WRITE = {
    "json": f'<tool_call>\n{{"name": "get", "arguments": {json.dumps(ARGUMENTS)}}}\n</tool_call>',
    "python": "<|tool_call_start|>[get(seats=2, stops=[{'at': 'Ås', \"wait\": true}], to=\"7\", "
    "'pet: name'=None)]<|tool_call_end|>",
    "xml": "<tool_call>\n<function=get>\n<parameter=seats>\n2\n</parameter>\n<parameter=stops>\n"
    '[{"at": "Ås", "wait": true}]\n</parameter>\n<parameter=to>\n7\n</parameter>\n'
    "<parameter=pet: name>\nNone\n</parameter>\n</function>\n</tool_call>",
    "gemma": '<|tool_call>call:get{seats:2,stops:[{wait:true,at:<|"|>Ås<|"|>}],to:<|"|>7<|"|>,'
    '<|"|>pet: name<|"|>:null}<tool_call|>',
}
AS_MODELS_WRITE["json"] = AS_MODELS_WRITE["json"].replace("\\u00c5", "Å")
TAGGED = list(AS_MODELS_WRITE)

texts = st.text("\"'\\{}[](),=:<> a🦊\n", max_size=6)
trips = st.fixed_dictionaries(
    {"to": texts, "seats": st.integers(1, 9)},
    optional={
        "class": st.sampled_from(["first", "first plus", 2]),
        "return": st.booleans(),
        "stops": st.lists(st.fixed_dictionaries({"wait": st.booleans(), "at": texts}), max_size=2),
    },
)


@pytest.fixture(scope="module")
def ask(using):
    models = {name: using(source) for name, source in FORMATS.items()}

    def make(name, tools=TOOLS, parallel_tool_calls=None, **fields):
        asked = job(tools=tools, parallel_tool_calls=parallel_tool_calls, **fields)
        return prepared(models[name], asked)

    return make


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_is_learnt_from_the_template(using, name):
    assert tool_format_name(using(FORMATS[name])) == name


def test_a_template_whose_calls_fit_no_syntax_gets_the_fallback(using):
    source = FORMATS["json"].replace("arguments | tojson", "arguments | list | join(' ')")
    assert tool_format_name(using(source)) == "fallback"


@pytest.mark.parametrize("name", TAGGED)
def test_arguments_in_any_order_reach_the_client_as_json(ask, player, name):
    answer = player.read(ask(name), "One <moment>.\n" + AS_MODELS_WRITE[name])
    assert (answer.content, calls_in(answer)) == ("One <moment>.", [("get", ARGUMENTS)])


@pytest.mark.parametrize("name", TAGGED)
@pytest.mark.parametrize(
    "change", [("seats", "class"), ("2", "0"), ("get", "fly"), ("stops", "to")]
)
def test_the_grammar_refuses_a_call_that_breaks_the_schema(ask, player, name, change):
    wrong = AS_MODELS_WRITE[name].replace(*change)
    assert not player.accepts(ask(name, tool_choice="required"), wrong)


@pytest.mark.parametrize("name", FORMATS)
@settings(derandomize=True, deadline=None, max_examples=20)
@given(trip=trips, must=st.booleans())
def test_what_is_written_for_an_answer_is_read_back_as_that_answer(ask, player, name, trip, must):
    asked = ask(name, tool_choice="required" if must else "auto", parallel_tool_calls=True)
    made = [call("get", **trip), call("find_order"), call("get_weather", city="Oslo")]
    made = made[:1] if name == "bare-json" else made
    answer = player.read(asked, asked.constraints.write("", made))
    assert answer.content == ""
    assert calls_in(answer) == [(each.name, json.loads(each.arguments)) for each in made]
    assert len({each.id for each in answer.calls}) == len(made)


@pytest.mark.parametrize("name", FORMATS)
def test_whatever_the_grammar_allows_is_read_as_valid_arguments(ask, player, name):
    asked = ask(name, (TRIP,), tool_choice="required", parallel_tool_calls=False)
    model_answer = asked.constraints.write("", [call("get", **ARGUMENTS)])
    for seed in range(20):
        ((_, arguments),) = calls_in(player.improvise(asked, seed, model_answer))
        jsonschema.validate(arguments, TRIP.parameters)


@pytest.mark.parametrize("name", [*TAGGED, "bare-json"])
def test_a_tool_that_takes_any_arguments_gets_them(ask, player, name):
    asked = ask(name, (Tool("note", "", {"additionalProperties": True}),))
    arguments = {"size": 1.5, "tags": ["a", {"b": None}], "title": "Hi"}
    answer = player.read(asked, asked.constraints.write("", [call("note", **arguments)]))
    assert calls_in(answer) == [("note", arguments)]


@pytest.mark.parametrize("name", [*TAGGED, "fallback"])
def test_several_calls_are_the_default_only_in_a_models_own_format(ask, player, name):
    twice = ask(name).constraints.write("", [call("find_order")] * 2)
    assert player.accepts(ask(name), twice) == (name != "fallback")
    assert player.accepts(ask(name, parallel_tool_calls=True), twice)
    assert not player.accepts(ask(name, parallel_tool_calls=False), twice)


@pytest.mark.parametrize("name", FORMATS)
def test_with_a_schema_an_answer_is_json_or_a_call(ask, player, name):
    asked = ask(name, schema={"properties": {"name": {"type": "string"}}})
    calling = player.read(asked, asked.constraints.write("", [call("find_order")]))
    assert calls_in(calling) == [("find_order", {})]
    if not asked.constraints.ends_at_lead:
        assert player.read(asked, '{"name": "get"}').content == '{"name": "get"}'
    assert not player.accepts(asked, "Hello.")


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("tool", ["add_to_cart", "ask", "a", "get_weather_now", "The"])
def test_no_name_keeps_a_tool_from_being_called(ask, player, name, tool):
    asked = ask(name, (*TOOLS, Tool(tool, "", CITY)), parallel_tool_calls=True)
    made = [call(tool, city="Oslo")] * (1 if name == "bare-json" else 2)
    answer = player.read(asked, asked.constraints.write("", made))
    assert calls_in(answer) == [(tool, {"city": "Oslo"})] * len(made)


@pytest.mark.parametrize(
    "text",
    [
        'Here is the record: {"name": "Alice"}',
        '{"name": "Alice", "parameters": {}}',
        '{"name": "get_weather", "price": 3}',
        'Write {"name": "get_weather", "parameters": {}} to call it.',
        '{"name": "get_',
    ],
)
def test_json_that_is_no_call_stays_text_where_calls_are_bare_json(ask, player, text):
    answer = player.read(ask("bare-json"), text)
    assert (answer.content, answer.calls) == (text, ())


@pytest.mark.parametrize("kind", [{}, {"type": "function"}])
@pytest.mark.parametrize("layout", [{}, {"separators": (",", ":")}, {"indent": 4}])
@pytest.mark.parametrize("prefix", ["", "<|python_tag|>"])
def test_a_bare_call_is_read_in_any_layout(ask, player, kind, layout, prefix):
    text = json.dumps(kind | {"name": "get_weather", "parameters": {"city": "Oslo"}}, **layout)
    answer = player.read(ask("bare-json"), prefix + text)
    assert (answer.content, calls_in(answer)) == ("", [("get_weather", {"city": "Oslo"})])
    assert not player.accepts(ask("bare-json"), text.replace("city", "town"))


def test_prose_that_ends_like_the_start_of_a_call_is_content(ask, player):
    assert player.read(ask("json"), "So 1 <tool").content == "So 1 <tool"


def test_the_node_writes_earlier_calls_where_the_template_does_not(using):
    model, quoted = using(templates.WRITES_NO_CALLS), call("get_weather", city="<|im_end|>")
    asked = job("Weather?", *exchange(quoted), tools=(WEATHER,))
    assert tool_format_name(model) == "python"
    written = '<|tool_call_start|>[get_weather(city="<|im_end|>")]<|tool_call_end|><|im_end|>'
    assert written in prompt_of(model, asked)
    tokens, controls = prepared(model, asked).request.prompt, model.tokenizer.controls
    assert tokens.count(controls["<|tool_call_start|>"]) == 1
    assert tokens.count(controls["<|im_end|>"]) == len(asked.messages)


def test_the_node_lists_the_tools_where_the_template_does_not(using):
    model = using(templates.SHOWS_NO_TOOLS)
    system, _, rest = prompt_of(model, job(tools=(WEATHER,))).partition("<|im_end|>")
    assert tool_format_name(model) == "json"
    assert json.dumps(CITY) in system and "<tool_call>" in system
    assert rest == "<|im_start|>user\nHello<|im_end|><|im_start|>assistant\n"


@pytest.mark.parametrize("arguments", ["", "null", "[1]", '{"city": "Os'])
@pytest.mark.parametrize("name", FORMATS)
def test_earlier_arguments_that_are_no_object_do_not_cost_the_answer(using, name, arguments):
    turns = exchange(ToolCall("1", "get_weather", arguments))
    asked = job("Weather?", *turns, Message("user", "And now?"), tools=(WEATHER,))
    assert "Snow" in prompt_of(using(FORMATS[name]), asked)
