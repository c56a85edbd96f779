"""`/v1/responses` on the real daemon, read by the types of OpenAI's own client."""

import json
from itertools import groupby

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.apis import RESPONSES
from tests.support.http_clients import WEATHER, user

SHORT = {"model": "any", "temperature": 0, "max_output_tokens": 12}
TOOLS = [{"type": "function"} | WEATHER["function"]]
EVENT = TypeAdapter(ResponseStreamEvent)


def events_of(response):
    events = []
    for block in response.text.strip().split("\n\n"):
        name, data = block.split("\n")
        events.append(EVENT.validate_json(data.removeprefix("data: ")))
        assert name == f"event: {events[-1].type}"
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events


@pytest.mark.parametrize(
    ("fields", "middle", "end"),
    [
        (
            {"input": "Tell a long story.", "top_logprobs": 1},
            "content_part.added output_text.delta output_text.done content_part.done",
            "incomplete",
        ),
        (
            {"input": "What is the weather in Oslo?", "tools": TOOLS, "max_output_tokens": 32},
            "function_call_arguments.delta function_call_arguments.done",
            "completed",
        ),
    ],
    ids=["text", "call"],
)
def test_a_stream_has_openais_events_in_their_order(daemon, fields, middle, end):
    events = events_of(daemon.http.post(RESPONSES, json=SHORT | fields | {"stream": True}))
    kinds = " ".join(kind.removeprefix("response.") for kind, _ in groupby(e.type for e in events))
    assert kinds == f"created in_progress output_item.added {middle} output_item.done {end}"
    whole = Response.model_validate(daemon.http.post(RESPONSES, json=SHORT | fields).json())
    without_ids = {"output": {0: {"id", "call_id"}}}
    outputs = [each.model_dump(exclude=without_ids) for each in (whole, events[-1].response)]
    assert outputs[0]["output"] == outputs[1]["output"]
    assert whole.status == end


def test_a_previous_response_stands_for_its_conversation_without_its_instructions(client):
    first = client.responses.create(input="My name is Anna.", instructions="Rhyme.", **SHORT)
    question = user("What is my name?")
    by_id = client.responses.create(input=question, previous_response_id=first.id, **SHORT)
    for answer in first.output[0], {"type": "item_reference", "id": first.output[0].id}:
        spelt = client.responses.create(
            input=[*user("My name is Anna."), answer, *question], **SHORT
        )
        assert spelt.usage.input_tokens == by_id.usage.input_tokens
        assert spelt.output_text == by_id.output_text
    assert client.responses.retrieve(first.id) == first
    client.responses.delete(first.id)
    with pytest.raises(openai.NotFoundError, match="whole conversation"):
        client.responses.create(input=question, previous_response_id=first.id, **SHORT)


def test_input_that_ends_with_an_answer_gets_a_new_turn(client):
    first = client.responses.create(input="Say hello.", **SHORT | {"max_output_tokens": 64})
    assert first.status == "completed"
    again = {"instructions": "Translate the last answer into French."} | SHORT
    handed_on = client.responses.create(input=[*user("Say hello."), *first.output], **again)
    by_id = client.responses.create(previous_response_id=first.id, **again)
    assert handed_on.output_text.strip() and handed_on.output_text == by_id.output_text


@pytest.mark.parametrize("stream", [False, True])
def test_a_function_is_called_and_answered_in_its_namespace(daemon, client, stream):
    tools = [{"type": "namespace", "name": "sky", "description": "Forecasts.", "tools": TOOLS}]
    asked = SHORT | {"tools": tools, "max_output_tokens": 32}
    body = {"input": "What is the weather in Oslo?", "tool_choice": "required", "stream": stream}
    response = daemon.http.post(RESPONSES, json=asked | body)
    first = events_of(response)[-1].response if stream else Response(**response.json())
    call = first.output[0]
    assert (call.namespace, call.name, first.tools[0].type) == ("sky", "get_weather", "namespace")
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "It is snowing."}
    second = client.responses.create(input=[result], previous_response_id=first.id, **asked)
    assert "snow" in second.output_text


@pytest.mark.parametrize("listed", [False, True])
def test_a_function_is_chosen_by_its_namespace(daemon, listed):
    tools = [{"type": "namespace", "name": name, "tools": TOOLS} for name in ("sky", "sea")]
    choice = {"type": "function", "name": "get_weather", "namespace": "sea"}
    if listed:
        choice = {"type": "allowed_tools", "mode": "required", "tools": [choice]}
    body = {"input": "Oslo?", "tools": tools, "tool_choice": choice, "max_output_tokens": 32}
    response = daemon.http.post(RESPONSES, json=SHORT | body).json()
    assert (response["output"][0]["namespace"], response["tool_choice"]) == ("sea", choice)


def test_what_a_stored_response_cannot_do_is_named(client):
    kept = client.responses.create(input="Hi", **SHORT).id
    for feature, ask in {
        "stream": lambda: client.responses.retrieve(kept, stream=True),
        "input_items": lambda: client.responses.input_items.list(kept),
        "cancel": lambda: client.responses.cancel(kept),
        "compact": lambda: client.responses.compact(model="any", previous_response_id=kept),
        "input_tokens": lambda: client.responses.input_tokens.count(input="Hi"),
    }.items():
        with pytest.raises(openai.BadRequestError, match=f"does not support `{feature}`"):
            ask()


def test_a_response_is_kept_for_its_tenant_alone_until_that_is_forgotten(guarded):
    def send(key, **fields):
        body = {"input": "Hello", "max_output_tokens": 1} | fields
        return guarded.http.post(RESPONSES, json=body, headers={"Authorization": f"Bearer {key}"})

    kept, unkept = send("bolt-key").json(), send("bolt-key", store=False).json()
    assert send("bolt-key", previous_response_id=kept["id"]).status_code == 200
    assert send("bolt-key", previous_response_id=unkept["id"]).status_code == 404
    assert send("acme-key", previous_response_id=kept["id"]).status_code == 404
    assert send("acme-key", input=[{"id": kept["output"][0]["id"]}]).status_code == 404
    assert guarded.http.get(f"{RESPONSES}/{kept['id']}").status_code == 404
    guarded.http.post("/gnus/v1/vtg/forget", json={"tenant": "bolt"}).raise_for_status()
    assert send("bolt-key", previous_response_id=kept["id"]).status_code == 404


def test_fields_that_cannot_change_the_answer_are_ignored(daemon):
    idle = {
        "include": ["reasoning.encrypted_content"],
        "reasoning": {"summary": "auto"},
        "text": {"verbosity": "low"},
        "truncation": "auto",
        "client_metadata": {"x-codex-installation-id": "1"},
        "background": False,
        "stream_options": {"include_obfuscation": False},
        "input": [{"type": "reasoning", "summary": [], "encrypted_content": "x"}, *user("Hi")],
    }
    answers = [daemon.http.post(RESPONSES, json=SHORT | f).json() for f in (idle, {"input": "Hi"})]
    assert len({json.dumps(answer["output"][0]["content"]) for answer in answers}) == 1


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"tools": [{"type": "web_search"}]}, "tools[0]", "hosted"),
        ({"tools": [*TOOLS, {"type": "mcp", "server_label": "a"}]}, "tools[1]", "mcp"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice", "hosted"),
        (
            {"tools": [{"type": "namespace", "name": "a", "tools": [{"type": "custom"}]}]},
            "tools[0].tools[0]",
            "custom",
        ),
        ({"input": None}, "input", "required"),
        ({"input": [{"type": "function_call_output", "output": ""}]}, "input[0].call_id", "requ"),
        ({"input": user([{"type": "input_image"}])}, "input[0].content[0].type", "input_image"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema", "required"),
        ({"background": True}, "background", "not support"),
        ({"conversation": "conv_1"}, "conversation", "not support"),
    ],
)
def test_a_bad_field_is_named(daemon, fields, param, cause):
    response = daemon.http.post(RESPONSES, json={"input": "Hello"} | fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param)
    assert cause in error["message"]
