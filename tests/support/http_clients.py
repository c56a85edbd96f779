"""Requests and responses as they cross the socket, for the API's tests."""

import json
import socket

import httpx2
import openai
from prometheus_client.parser import text_string_to_metric_families

CHAT = "/v1/chat/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "temperature": 0, "max_tokens": 4}
# Tokens 0 and 2 are the ones that end an answer, so this runs until it is stopped.
ENDLESS = HELLO | {"max_tokens": 2000, "logit_bias": {"0": -100, "2": -100}, "temperature": 1}

# A template that knows tools, and writes calls in tags as the Hermes and Qwen models do.
TOOL_TEMPLATE = """\
{% if tools %}<|im_start|>system
{% for tool in tools %}{{ tool.function | tojson }}
{% endfor %}<|im_end|>
{% endif %}
{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}{% for call in m.tool_calls or [] %}{{ '\\n' if not loop.first }}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}<|im_start|>assistant{{ '\\n' }}"""


def function(name, description="", **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }


WEATHER = function("get_weather", "Get the weather.", city={"enum": ["Oslo", "Paris"]})
MUSIC = function("play_music", "Play music.", genre={"enum": ["jazz", "rock"]})


def user(text):
    return [{"role": "user", "content": text}]


def json_schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def openai_client(daemon):
    http = httpx2.Client(transport=httpx2.HTTPTransport(uds=str(daemon.socket)))
    return openai.OpenAI(base_url="http://node/v1", api_key="none", http_client=http, max_retries=0)


def async_openai_client(daemon):
    http = httpx2.AsyncClient(transport=httpx2.AsyncHTTPTransport(uds=str(daemon.socket)))
    return openai.AsyncOpenAI(
        base_url="http://node/v1", api_key="none", http_client=http, max_retries=0
    )


def chunks_of(response):
    """A stream's chunks. Each event must be valid UTF-8 and JSON, and the last `[DONE]`."""
    assert response.headers["content-type"].startswith("text/event-stream"), response.text
    *events, done, rest = response.content.split(b"\n\n")
    assert (done, rest) == (b"data: [DONE]", b"")
    return [json.loads(event.decode().removeprefix("data: ")) for event in events]


def content_of(chunks, index=0):
    choices = (choice for chunk in chunks for choice in chunk["choices"])
    return "".join(c["delta"].get("content") or "" for c in choices if c["index"] == index)


def send_only(path, body, route=CHAT):
    """A connection that has sent a request, and reads nothing unless the test does."""
    data = json.dumps(body).encode()
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(str(path))
    head = f"POST {route} HTTP/1.1\r\nHost: node\r\nContent-Length: {len(data)}\r\n\r\n"
    connection.sendall(head.encode() + data)
    return connection


def metric(text, name, **labels):
    """The sum of the samples that have these labels."""
    return sum(
        sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name == f"gnusnode_{name}" and labels.items() <= sample.labels.items()
    )
