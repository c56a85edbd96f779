import json
from contextlib import closing
from http.server import BaseHTTPRequestHandler

import pytest

from gnusnode.cli.bench.arms import adapted, external_arm
from gnusnode.cli.bench.plan import BenchRunner
from gnusnode.cli.bench.workload import choose_cases
from gnusnode.inference.model.progress import unreported
from gnusnode.teaching.examples.client import ChatClient, ServerError
from gnusnode.teaching.examples.example import by_family
from tests.support.daemons import gnusnode
from tests.support.examples import chat, local_server, saying, scripted_server, write_lines

CALL = ['{"name": "start_timer", ', '"arguments": {"minutes": 3}}']
COMMANDS = by_family(choose_cases()[1])["toolcall"]


@pytest.fixture
def simple_server():
    """A client of a server that has no timings and ignores tools, and the bodies that it got."""
    bodies = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(json.dumps({"data": [{"id": "theirs"}]}))

        def do_POST(self):
            bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            chunks = [{"choices": [{"delta": {"content": piece}}]} for piece in CALL]
            chunks.append({"choices": [], "usage": {"completion_tokens": 9}})
            stream = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
            whole = json.dumps({"choices": [{"message": {"content": "Hi"}}]})
            self.reply(stream + "data: [DONE]\n\n" if bodies[-1].get("stream") else whole)

        def reply(self, text):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(text.encode())

    with local_server(Handler) as port, closing(ChatClient(f"http://127.0.0.1:{port}")) as client:
        yield client, bodies


def test_a_server_that_ignores_tool_choice_gets_the_equivalent_schema(simple_server):
    client, bodies = simple_server
    reply = adapted(client)(COMMANDS[0].request | {"gnus": {"role": "code"}})
    assert (reply.tool, json.loads(reply.text), reply.tokens) == ("start_timer", {"minutes": 3}, 9)
    sent = bodies[-1]
    calls = sent["response_format"]["json_schema"]["schema"]["anyOf"]
    assert [call["properties"]["arguments"] for call in calls] == [
        tool["parameters"] for tool in COMMANDS[0].tools
    ]
    assert "start_timer" in json.dumps(sent["messages"])
    assert sent["model"] == "theirs"
    assert not {"tools", "tool_choice", "gnus"} & set(sent)


def test_an_external_server_is_warmed_once(simple_server):
    client, bodies = simple_server
    arm = external_arm(client, None, COMMANDS[:2], unreported)
    bodies.clear()
    runs = list(BenchRunner(COMMANDS[2:3], temperature=1).in_turns([arm], 2))
    assert [len(run.samples) for run in runs] == [1, 1]
    assert [body["temperature"] for body in bodies] == [0, 0, 1, 1]
    assert bodies[2]["seed"] == bodies[3]["seed"]


def test_with_no_temperature_each_request_keeps_its_own_or_none(simple_server):
    client, bodies = simple_server
    arm = external_arm(client, None, [], unreported)
    bodies.clear()
    greedy = COMMANDS[0].greedy_by_default()
    BenchRunner([greedy, COMMANDS[1]], temperature=None).run(arm, "")
    assert [body.get("temperature") for body in bodies[-2:]] == [0, None]


def test_a_benchmark_that_could_compare_nothing_fails(tmp_path, model_file):
    path = write_lines(tmp_path / "test.jsonl", [chat("down", max_tokens=2)])
    flags = ["--model", model_file, "--set", "model.threads=1", "--arms", "plain", "--runs", 1]
    whole = {"choices": [{"message": saying("Hi")}], "timings": {"predicted_ms": 1}}
    with scripted_server(lambda text: 529 if text == "down" else whole) as (url, _):
        done = gnusnode("bench", path, *flags, "--against", url)
    assert "rival refused test.jsonl:1: 529" in done.stdout
    assert (done.returncode, "nothing was compared" in done.stderr) == (1, True)


def test_an_absent_server_is_named(tmp_path):
    with (
        closing(ChatClient(f"{tmp_path}/absent.sock")) as client,
        pytest.raises(ServerError) as error,
    ):
        adapted(client)
    assert "absent.sock" in str(error.value)
