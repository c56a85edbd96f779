"""What holds for chat completions holds for the Responses API and for Ollama's."""

import json
from dataclasses import replace

import pytest

from tests.support import templates
from tests.support.apis import APIS, OLLAMA_CHAT, RESPONSES, Ask, reply_of, tool_turns
from tests.support.daemons import Daemon, gnusnode
from tests.support.http_clients import CHAT, MUSIC, WEATHER, metric, user
from tests.support.specialists import INSTRUCTIONS, random_specialist

GREEDY = {"temperature": 0}
WILD = {"temperature": 1.3, "seed": 7, "top_k": 30, "top_p": 0.95, "min_p": 0.01}
BRIEF = [{"role": "system", "content": "Be brief."}]
OSLO = user("What is the weather in Oslo?")
QUANTITY = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
COUNTING = [*user("Count to ten."), {"role": "assistant", "content": "one, two, three,"}]
ASKS = {
    "text": Ask(BRIEF + user("Name a river. 🦊"), samplers=GREEDY | {"stop": ["."]}),
    "sampled": Ask(user("Tell a story."), samplers=WILD | {"repeat_penalty": 1.3}),
    "schema": Ask(user("I'd like two lattes."), schema=QUANTITY),
    "call": Ask(OSLO, [WEATHER, MUSIC]),
    "result": Ask(OSLO + tool_turns("get_weather", {"city": "Oslo"}, "Snow."), [WEATHER]),
}


def reply(daemon, api, ask, **options):
    return reply_of(api, daemon.http.post(api, json=ask.body(api), **options))


@pytest.mark.parametrize("name", ASKS)
def test_the_same_request_gives_the_same_tokens_through_each_api(daemon, name):
    ask = replace(ASKS[name], max_tokens=16)
    plain = reply(daemon, CHAT, replace(ask, gnus={"speculation": "off"}))
    assert plain.text or plain.calls
    for api in APIS:
        for stream in False, True:
            other = reply(daemon, api, replace(ask, stream=stream))
            assert (other, other.gnus["family"]) == (plain, plain.gnus["family"]), (api, stream)


@pytest.mark.parametrize("api", [CHAT, OLLAMA_CHAT])
def test_a_last_message_from_the_assistant_is_gone_on_with(daemon, api):
    assert reply(daemon, api, Ask(COUNTING, max_tokens=1, samplers=GREEDY)).text == " four"


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("stream", [False, True])
def test_a_withheld_call_leaves_no_content_and_a_reason_that_a_client_can_test(daemon, api, stream):
    ask = Ask(OSLO, [WEATHER], gnus={"min_confidence": 0.9}, stream=stream)
    response = daemon.http.post(api, json=ask.body(api))
    withheld = reply_of(api, response)
    assert (withheld.text, withheld.calls) == ("", ())
    assert [call["name"] for call in withheld.gnus["withheld"]] == ["get_weather"]
    key = {CHAT: "finish_reason", RESPONSES: "reason", OLLAMA_CHAT: "done_reason"}[api]
    assert f'"{key}":"content_filter"' in response.text


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("role", ["user", "system", "assistant"])
def test_a_part_with_no_text_is_refused_by_name(daemon, api, role):
    messages = [{"role": role, "content": [{"type": "text", "value": "Name a river"}]}]
    response = daemon.http.post(api, json=Ask(messages).body(api))
    named = "[0].content`" if api == OLLAMA_CHAT else "[0].content[0].text` is required"
    assert response.status_code == 400 and named in response.text


def test_a_repeat_penalty_changes_the_answer_within_its_window(daemon):
    def text(**penalty):
        ask = Ask(user("Repeat: no no no no no no"), max_tokens=10, samplers=GREEDY | penalty)
        return reply(daemon, OLLAMA_CHAT, ask).text

    assert text(repeat_penalty=2, repeat_last_n=0) == text() != text(repeat_penalty=2)


@pytest.mark.parametrize(("api", "route"), [(RESPONSES, "responses"), (OLLAMA_CHAT, "ollama_chat")])
def test_keys_names_deadlines_verifiers_and_metrics_apply(guarded, api, route):
    def status(key=None, **fields):
        body = replace(Ask(user("Hello"), max_tokens=1), **fields).body(api)
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        return guarded.http.post(api, json=body, headers=headers).status_code

    assert status("acme-key") == 200
    assert status("acme-kye") == 401
    assert status("acme-key", gnus={"tenant": "bolt"}) == 403
    assert status(model="gpt-4o") == 404
    assert status(schema=QUANTITY, gnus={"on_failure": "error"}) == 422
    assert status(messages=user("sea " * 900), gnus={"deadline_s": 0.001}) == 504
    assert metric(guarded.http.get("/metrics").text, "requests_total", route=route, status="504")


@pytest.fixture(scope="module")
def thinker(new_home):
    """Its template opens a thought, unless thinking is off."""
    (template := new_home() / "thinks.jinja").write_text(templates.THINKS["at once"])
    (keys := template.with_name("keys")).write_text("bolt-key")
    settings = {"model.template_file": template, "tenants.bolt.api_key_file": keys}
    with Daemon(new_home(), settings) as running:
        yield running


@pytest.mark.parametrize(
    ("api", "off"),
    [
        (CHAT, {"reasoning_effort": "none"}),
        (CHAT, {"chat_template_kwargs": {"enable_thinking": False}}),
        (RESPONSES, {"reasoning": {"effort": "none"}}),
        (OLLAMA_CHAT, {"think": False}),
    ],
)
def test_a_thought_comes_apart_from_the_answer_and_can_be_turned_off(thinker, api, off):
    ask = Ask(user("Why is the sky blue?"), max_tokens=4, samplers=GREEDY)
    thinking = reply(thinker, api, ask)
    assert thinking.thought and not thinking.text
    assert reply(thinker, api, replace(ask, stream=True)) == thinking
    direct = reply_of(api, thinker.http.post(api, json=ask.body(api) | off))
    assert not direct.thought and direct.tokens[0] > thinking.tokens[0]


def test_a_specialist_is_listed_and_counted_and_answers_greedily(thinker, model, tmp_path):
    taught = random_specialist(tmp_path, model)
    gnusnode("specialist", "import", taught, "--home", thinker.home, check=True)
    assert "orders" in [each["id"] for each in thinker.http.get("/v1/models").json()["data"]]
    assert metric(thinker.http.get("/metrics").text, "specialist_info", specialist="orders") == 1
    assert "orders:latest" in json.dumps(thinker.http.get("/api/tags").json())

    def temperature(**fields):
        body = {"input": "Two rolls.", "max_output_tokens": 1} | fields
        return thinker.http.post(RESPONSES, json=body).json()["temperature"]

    assert temperature(instructions=INSTRUCTIONS) == temperature(model="orders") == 0
    assert temperature(gnus={"specialist": "orders"}) == 0
    assert temperature(model="orders", seed=1) == temperature() > 0
    assert temperature(instructions=INSTRUCTIONS, gnus={"specialist": False}) > 0

    named = Ask(user("Two rolls."), max_tokens=1, model="orders:latest")
    assert reply(thinker, OLLAMA_CHAT, named).gnus["specialist"]["name"] == "orders"
    counted = thinker.http.get("/metrics").text
    assert metric(counted, "specialist_answers_total", specialist="orders") == 5
    for route in "/metrics", "/v1/models", "/api/tags":
        other = thinker.http.get(route, headers={"Authorization": "Bearer bolt-key"})
        assert other.is_success and "orders" not in other.text
