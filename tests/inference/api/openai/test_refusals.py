"""Bad requests get an error in OpenAI's shape that names the cause, and the daemon lives on."""

import json
from functools import reduce

import pytest
from openai.types import ErrorObject

from gnusnode.inference.api.http.middleware import MAX_BODY_BYTES
from tests.support.http_clients import CHAT, HELLO, WEATHER, function, json_schema, user

DEEP = reduce(lambda inner, _: {"type": "array", "items": inner}, range(70), {})
IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
SCHEMA = "response_format.json_schema.schema"


def refusal(response, status=400):
    assert response.status_code == status, response.text
    return ErrorObject.model_validate(response.json()["error"], strict=True)


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"messages": None}, "messages", "required"),
        ({"messages": []}, "messages", "at least 1"),
        ({"messages": ["Hello"]}, "messages[0]", "object"),
        ({"messages": [{"role": "robot", "content": "x"}]}, "messages[0].role", "robot"),
        ({"messages": [{"role": "user"}]}, "messages[0].content", "required"),
        ({"messages": IMAGE}, "messages[0].content[0].type", "image_url"),
        ({"temperature": 2.5}, "temperature", "2"),
        ({"temperature": "hot"}, "temperature", "number"),
        ({"max_tokens": 0}, "max_tokens", "1"),
        ({"max_tokens": True}, "max_tokens", "integer"),
        ({"n": 1000}, "n", "16"),
        ({"stop": ["x"] * 100}, "stop", "16"),
        ({"stop": "x" * 1000}, "stop[0]", "256"),
        ({"top_logprobs": 2}, "top_logprobs", "logprobs"),
        ({"logit_bias": {"cat": 1}}, "logit_bias.cat", "pattern"),
        ({"logit_bias": {"999999": 1}}, "logit_bias", "999999"),
        ({"repeat_penalty": 0}, "repeat_penalty", "0.1"),
        ({"mirostat": 2, "mirostat_tau": 5}, "mirostat", "not support"),
        ({"reasoning_effort": "some"}, "reasoning_effort", "minimal"),
        ({"gnus": {"specialist": 3}}, "gnus.specialist", "string"),
        ({"gnus": {"min_confidence": 90}}, "gnus.min_confidence", "1"),
        ({"audio": {"voice": "alloy"}}, "audio", "not support"),
        ({"functions": [{"name": "f"}]}, "functions", "not support"),
        ({"gnus": {"speculaton": "off"}}, "gnus.speculaton", "not support"),
        ({"gnus": {"drafters": ["oracle"]}}, "gnus.drafters[0]", "vtg_lookup"),
        ({"tool_choice": "required"}, "tool_choice", "no tool"),
        ({"tools": [WEATHER], "tool_choice": function("fly")}, "tool_choice", "fly"),
        ({"tools": [WEATHER, WEATHER]}, "tools", "same name"),
        ({"tools": [function('a"b')]}, "tools[0].function.name", "pattern"),
        ({"tools": [function("f", a={"type": "text"})]}, "tools.f.parameters", "text"),
        ({"response_format": {"type": "json_schema"}}, SCHEMA, "required"),
        ({"response_format": json_schema(DEEP)}, SCHEMA, "nest"),
        ({"response_format": json_schema({"title": "x" * 200_000})}, SCHEMA, "bytes"),
        ({"response_format": json_schema({"pattern": "^(a$"})}, "response_format", "^(a$"),
        ({"response_format": json_schema({"$ref": "other.json"})}, "response_format", "other.json"),
    ],
)
def test_a_bad_field_is_named(daemon, fields, param, cause):
    error = refusal(daemon.http.post(CHAT, json=HELLO | {"stream": True} | fields))
    assert error.param == param
    assert cause in error.message


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": ""}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": 7}, "prompt"),
        ({"prompt": [-1]}, "prompt"),
        ({"prompt": [[500]] * 15 + [[-1]], "stream": True}, "prompt"),
        ({"prompt": "a", "suffix": "z"}, "suffix"),
        ({"prompt": "a", "echo": True, "logprobs": 1}, "echo"),
    ],
)
def test_a_bad_field_of_a_text_completion_is_named(daemon, fields, param):
    assert refusal(daemon.http.post("/v1/completions", json=fields)).param == param


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b"{", b"\xff\xfe", b"[" * 100_000, b'{"top_p": NaN}'],
    ids=["empty", "array", "cut", "not-utf8", "deep", "nan"],
)
def test_a_body_that_is_no_json_object_is_refused(daemon, body):
    assert refusal(daemon.http.post(CHAT, content=body)).code == "invalid_json"


def test_a_body_from_curl_with_a_byte_order_mark_is_served(daemon):
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    body = json.dumps(HELLO).encode("utf-8-sig")
    assert daemon.http.post(CHAT, content=body, headers=form).status_code == 200


def test_too_large_a_body_is_refused_with_or_without_a_length(daemon):
    body = json.dumps({"messages": user("x" * 2 * MAX_BODY_BYTES)}).encode()
    for content in body, iter([body]):
        assert str(MAX_BODY_BYTES) in refusal(daemon.http.post(CHAT, content=content), 413).message
    assert daemon.http.get("/health").status_code == 200


def test_a_prompt_one_token_too_long_is_refused_with_both_sizes(daemon):
    context = daemon.settings["model.context"]
    error = refusal(daemon.http.post("/v1/completions", json={"prompt": [500] * (context + 1)}))
    assert error.code == "context_length_exceeded"
    assert str(context) in error.message and str(context + 1) in error.message


def test_a_vast_prompt_is_refused_before_it_is_tokenized(daemon):
    error = refusal(daemon.http.post("/v1/completions", json={"prompt": "sea " * 400_000}))
    assert error.code == "context_length_exceeded"
    assert "1600000 characters" in error.message


def test_wrong_routes_and_methods_say_so(daemon):
    assert "/v1/images" in refusal(daemon.http.post("/v1/images"), 404).message
    assert "POST" in refusal(daemon.http.get(CHAT), 405).message
    assert "vtg/polish" in refusal(daemon.http.post("/gnus/v1/vtg/polish"), 404).message
