"""Tools on the real daemon, with a template that knows them and with one that does not."""

import asyncio
import json
from typing import Literal

import pydantic
import pytest
from openai.types.chat import ChatCompletion
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from tests.support.http_clients import (
    MUSIC,
    WEATHER,
    async_openai_client,
    function,
    json_schema,
    openai_client,
    user,
)

QUESTION = "What is the weather in Oslo?"


@pytest.fixture(params=["daemon", "guarded"], ids=["plain", "native"])
def either(request):
    return request.getfixturevalue(request.param)


def calls_of(body):
    calls = ChatCompletion.model_validate(body, strict=True).choices[0].message.tool_calls or []
    return [(call.function.name, json.loads(call.function.arguments)) for call in calls]


def test_a_required_call_names_the_right_tool(daemon):
    body = daemon.chat("Play some jazz.", tools=[WEATHER, MUSIC], tool_choice="required")
    assert calls_of(body) == [("play_music", {"genre": "jazz"})]
    assert body["choices"][0]["finish_reason"] == "tool_calls"
    assert body["choices"][0]["message"]["content"] is None


def test_a_named_tool_is_called_whatever_was_asked(either):
    choice = {"type": "function", "function": {"name": "play_music"}}
    body = either.chat(QUESTION, tools=[WEATHER, MUSIC], tool_choice=choice, max_tokens=48)
    assert [name for name, _ in calls_of(body)] == ["play_music"]


def test_allowed_tools_narrow_the_choice(daemon):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [MUSIC]}}
    body = daemon.chat(QUESTION, tools=[WEATHER, MUSIC], tool_choice=choice)
    assert [name for name, _ in calls_of(body)] == ["play_music"]


def test_none_answers_as_if_there_were_no_tools(either):
    body = either.chat(QUESTION, tools=[WEATHER], tool_choice="none", max_tokens=4)
    assert body["choices"] == either.chat(QUESTION, max_tokens=4)["choices"]


def test_auto_calls_the_tool_that_fits(daemon):
    assert calls_of(daemon.chat(QUESTION, tools=[WEATHER])) == [("get_weather", {"city": "Oslo"})]


def test_a_tool_whose_name_starts_like_the_nodes_own_words_is_called(daemon):
    product = {"type": "string"}
    tools = [
        function("get_price", "Get the price of a product.", product=product),
        function("add_to_cart", "Add a product to the cart.", product=product),
        function("track_order", "Track an order.", order_id=product),
    ]
    body = daemon.chat("Add 3 bananas to my cart.", tools=tools)
    assert [name for name, _ in calls_of(body)] == ["add_to_cart"]


def test_stop_strings_leave_a_call_whole_and_its_logprobs_lack_the_nodes_words(daemon):
    body = daemon.chat(QUESTION, tools=[WEATHER], stop=[".", "Oslo", " "], logprobs=True)
    assert calls_of(body) == [("get_weather", {"city": "Oslo"})]
    scored = "".join(entry["token"] for entry in body["choices"][0]["logprobs"]["content"])
    assert scored.startswith(" get_weather")


def test_a_last_message_from_the_assistant_is_gone_on_with(either):
    messages = [*user("Count to ten."), {"role": "assistant", "content": "one, two, three,"}]
    assert either.chat(messages, max_tokens=1)["choices"][0]["message"]["content"] == " four"


def test_a_reply_in_words_is_what_it_would_be_with_no_tools(daemon, model):
    (ask,) = model.tokenizer.encode(" ask")
    options = {"logit_bias": {ask: 8}, "max_tokens": 20, "logprobs": True, "stop": ["."]}
    (choice,) = daemon.chat("Who wrote Hamlet?", tools=[WEATHER], **options)["choices"]
    assert [choice] == daemon.chat("Who wrote Hamlet?", **options)["choices"]
    assert choice["finish_reason"] == "stop"
    assert "Shakespeare" in choice["message"]["content"]


def test_a_reply_forced_by_logit_bias_keeps_to_the_schema(daemon, model):
    (ask,) = model.tokenizer.encode(" ask")
    form = json_schema({"enum": ["yes", "no"]})
    body = daemon.chat("Is ice cold?", tools=[WEATHER], response_format=form, logit_bias={ask: 50})
    assert json.loads(body["choices"][0]["message"]["content"]) in ("yes", "no")


def test_several_calls_stream_through_the_clients_helper(either):
    """The bias against ending makes so small a model go on to the most calls allowed."""
    tools = [function("go", way={"enum": ["up", "down"]})]
    options = {"tool_choice": "required", "parallel_tool_calls": True, "temperature": 0}
    options |= {"max_tokens": 400, "logit_bias": {"0": -100, "2": -100}}
    with (
        openai_client(either) as client,
        client.chat.completions.stream(
            model="gpt-4o-mini", messages=user("Go up, then down."), tools=tools, **options
        ) as stream,
    ):
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        (choice,) = stream.get_final_completion().choices
    calls = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls"
    assert len({call.id for call in calls}) == len(calls) == 8
    assert all(json.loads(call.function.arguments)["way"] in ("up", "down") for call in calls)
    deltas = [delta for chunk in chunks for delta in chunk.choices[0].delta.tool_calls or []]
    for index, call in enumerate(calls):
        first, *rest = [delta for delta in deltas if delta.index == index]
        assert (first.id, first.function.name) == (call.id, "go")
        assert all(delta.id is None for delta in rest)


def test_tools_with_no_parameters_long_strings_and_patterns_work(daemon):
    def arguments(tool):
        return calls_of(daemon.chat("Do it: a1", tools=[tool], tool_choice="required"))[0][1]

    assert arguments({"type": "function", "function": {"name": "ping"}}) == {}
    code = arguments(function("save", code={"type": "string", "pattern": r"^\w\d$"}))["code"]
    assert code.isascii() and len(code) == 2 and code[1].isdigit()
    assert list(arguments(function("save", note={"type": "string", "maxLength": 10000}))) == [
        "note"
    ]


def test_a_call_that_is_cut_off_in_its_arguments_is_withheld(daemon):
    options = {"tools": [WEATHER], "tool_choice": "required"}
    whole = daemon.chat(QUESTION, **options)
    assert calls_of(whole) == [("get_weather", {"city": "Oslo"})]
    cut = daemon.chat(QUESTION, **options, max_tokens=whole["usage"]["completion_tokens"] - 3)
    (choice,) = cut["choices"]
    assert choice["finish_reason"] == "length" and "tool_calls" not in choice["message"]
    assert not choice["message"]["content"] and '"city"' in cut["gnus"]["withheld"][0]["arguments"]


def test_the_model_answers_from_a_result(daemon):
    called = {"name": "get_weather", "arguments": '{"city": "Oslo"}'}
    messages = [
        *user(QUESTION),
        {"role": "assistant", "content": None, "tool_calls": [{"id": "c1", "function": called}]},
        {"role": "tool", "tool_call_id": "c1", "content": "It is snowing in Oslo, at -17 degrees."},
    ]
    body = daemon.chat(messages, tools=[WEATHER])
    content = body["choices"][0]["message"]["content"]
    assert "snow" in content or "17" in content


class Forecast(pydantic.BaseModel):
    sky: Literal["sunny", "snowing"]


@pytest.mark.parametrize("output_type", [str, Forecast])
def test_an_agent_framework_runs_a_whole_tool_loop(daemon, output_type):
    asked = []

    def get_weather(city: Literal["Oslo", "Paris"]) -> str:
        """Get the weather in a city."""
        asked.append(city)
        return "It is snowing."

    async def run():
        async with async_openai_client(daemon) as client:
            model = OpenAIChatModel("gpt-4o", provider=OpenAIProvider(openai_client=client))
            agent = Agent(model, tools=[get_weather], output_type=output_type)
            return await agent.run(QUESTION, model_settings={"temperature": 0, "max_tokens": 32})

    output = asyncio.run(run()).output
    assert asked == ["Oslo"]
    assert "snow" in str(output)


def test_one_tool_is_called_for_each_of_two_lamps_and_then_the_reply_is_the_models(daemon, model):
    """So small a model copies its first call, unless a bias leads it to the other lamp."""
    tools = [function("turn_on", "Turn on a lamp.", lamp={"enum": ["hall", "porch"]})]
    messages, lamps = user("Turn on the hall lamp and the porch lamp"), []
    for _ in range(3):
        bias = {model.tokenizer.encode("porch")[0]: 15} if len(lamps) == 1 else {}
        body = daemon.chat(messages, tools=tools, logprobs=True, logit_bias=bias)
        (choice,) = body["choices"]
        lamps += [arguments["lamp"] for _, arguments in calls_of(body)]
        results = [
            {"role": "tool", "tool_call_id": call["id"], "content": '{"success": true}'}
            for call in choice["message"].get("tool_calls", [])
        ]
        messages = [*messages, choice["message"], *results]
    reply = "".join(entry["token"] for entry in choice["logprobs"]["content"])
    assert lamps == ["hall", "porch"]
    assert reply == choice["message"]["content"] and "plain words" not in reply
