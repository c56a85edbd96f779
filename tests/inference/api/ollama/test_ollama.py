"""Ollama's routes on the real daemon. The keys are those that Ollama 0.24.0 sends."""

import json

import ollama
import pytest

from tests.support.apis import OLLAMA_CHAT, reply_of
from tests.support.http_clients import WEATHER, user

GENERATE = "/api/generate"
SHORT = {"temperature": 0, "num_predict": 6}
COUNTS = {"total_duration", "load_duration", "prompt_eval_count", "prompt_eval_duration"}
ENDING = COUNTS | {"eval_count", "eval_duration", "done_reason"}


@pytest.fixture(scope="module")
def client(kiosk):
    with ollama.Client(kiosk.url) as opened:
        yield opened


@pytest.mark.parametrize(
    ("route", "fields", "keys", "last_keys"),
    [
        (OLLAMA_CHAT, {"messages": user("Hi")}, {"message"}, set()),
        (GENERATE, {"prompt": "Hi"}, {"response"}, {"context"}),
        (GENERATE, {"prompt": "Hi", "raw": True}, {"response"}, set()),
    ],
)
def test_an_answer_streams_by_default_in_ollamas_shape(kiosk, route, fields, keys, last_keys):
    response = kiosk.http.post(route, json={"model": "llama3.2", "options": SHORT} | fields)
    assert response.headers["content-type"] == "application/x-ndjson"
    *parts, last = map(json.loads, response.text.splitlines())
    keys = keys | {"model", "created_at", "done"}
    assert parts and all(part.keys() == keys and not part["done"] for part in parts)
    assert last.keys() == keys | ENDING | last_keys | {"gnus"}
    assert (last["model"], last["done_reason"], last["eval_count"]) == ("llama3.2", "length", 6)


def test_generate_goes_on_from_its_context_as_a_chat_would(client):
    first = client.generate("any", "My name is Zoë.", options=SHORT)
    second = client.generate("any", "What is my name?", context=first.context, options=SHORT)
    turns = [*user("My name is Zoë."), {"role": "assistant", "content": first.response}]
    chat = client.chat("any", turns + user("What is my name?"), options=SHORT)
    assert second.response == chat.message.content
    assert second.prompt_eval_count == chat.prompt_eval_count


def test_a_raw_prompt_is_a_text_completion(kiosk, client):
    text = kiosk.http.post("/v1/completions", json={"prompt": "One, two,", "max_tokens": 6}).json()
    raw = client.generate("any", "One, two,", raw=True, options=SHORT)
    assert raw.response == text["choices"][0]["text"]


def test_options_that_place_a_model_or_that_the_node_lacks_change_nothing(client):
    idle = {"num_ctx": 8192, "num_gpu": 1, "num_thread": 8, "penalize_newline": True}
    idle |= {"mirostat": 2, "typical_p": 0.7, "tfs_z": 0.5}
    plain = client.chat("any", user("Hi"), options=SHORT)
    assert (
        client.chat("any", user("Hi"), options=SHORT | idle, keep_alive=0).message == plain.message
    )


def test_a_body_is_read_as_loosely_as_ollama_reads_it(kiosk):
    question, function = "What is the weather in Oslo?", WEATHER["function"]
    city = function["parameters"]["properties"]["city"]
    parameters = capitalized(function["parameters"]) | {"Properties": {"city": capitalized(city)}}
    tool = {"Type": "", "Function": capitalized(function) | {"Parameters": parameters}}
    turns = [{"role": "Developer", "content": "Be brief."}, *user(question)]
    loose = {"Messages": list(map(capitalized, turns)), "Tools": [tool], "STREAM": False}
    usual = {"messages": [turns[0] | {"role": "system"}, turns[1]], "tools": [WEATHER]}
    responses = [kiosk.http.post(OLLAMA_CHAT, json=body) for body in (loose, usual)]
    replies = [reply_of(OLLAMA_CHAT, response) for response in responses]
    assert replies[0].calls and replies[0] == replies[1]
    assert responses[0].json()["done"]


def capitalized(fields):
    kept = "additionalProperties"
    return {key if key == kept else key.title(): value for key, value in fields.items()}


def test_a_request_with_no_prompt_only_loads(client):
    assert client.generate("any").done_reason == client.chat("any").done_reason == "load"


def test_models_are_listed_and_shown_with_their_facts(client, model):
    client.embed("all-minilm", "loaded")
    listed = client.list().models
    assert [each.model for each in listed] == ["smollm2-135m:latest", "all-minilm:latest"]
    assert (listed[0].digest, listed[0].size) == (model.fingerprint.hex(), model.size_bytes)
    assert [each.details.parameter_size for each in listed] == ["134.52M", "22.57M"]
    assert [each.context_length for each in client.ps().models] == [2048, 256]
    assert client.show(listed[0].model).modelinfo["llama.context_length"] == 2048
    assert client.show("all-minilm").capabilities == ["embedding"]


@pytest.mark.parametrize(
    ("method", "arguments", "command"),
    [
        ("pull", ["llama3.2"], "gnusnode model pull"),
        ("push", ["orders"], "gnusnode fleet publish"),
        ("create", ["orders"], "gnusnode teach"),
        ("copy", ["a", "b"], "api.aliases"),
        ("delete", ["a"], "gnusnode model remove"),
    ],
)
def test_a_route_that_manages_models_names_the_command(client, method, arguments, command):
    with pytest.raises(ollama.ResponseError, match=command):
        getattr(client, method)(*arguments)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"format": "xml"}, "format"),
        ({"images": ["aGk="]}, "images"),
        ({"suffix": "}"}, "suffix"),
        ({"context": [1, 4093, 198]}, "context"),
        ({"context": [2**40]}, "context"),
        ({"prompt": "sea " * 5000, "options": {"num_ctx": 8192}}, "model.context. `num_ctx`"),
        ({"options": {"temperature": "hot"}}, "options.temperature"),
        ({"model": "all-minilm:latest"}, "embeddings"),
    ],
)
def test_an_error_is_one_string_that_names_the_cause(kiosk, fields, cause):
    response = kiosk.http.post(GENERATE, json={"prompt": "Hi"} | fields)
    assert (response.status_code, list(response.json())) == (400, ["error"])
    assert cause in response.json()["error"]


def test_options_are_a_map_whose_keys_have_one_case_as_in_ollama(kiosk):
    body = {"Prompt": "Count to 20.", "Stream": False, "Options": SHORT | {"Num_Predict": 1}}
    assert kiosk.http.post(GENERATE, json=body).json()["eval_count"] == 6
