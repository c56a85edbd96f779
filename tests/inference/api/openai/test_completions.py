"""The real daemon, through the `openai` package."""

import asyncio
import json
from typing import Literal

import openai
import pydantic
import pytest
from openai.types import Completion, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.support.http_clients import (
    CHAT,
    ENDLESS,
    HELLO,
    async_openai_client,
    chunks_of,
    content_of,
    json_schema,
    metric,
    user,
)

SAMPLED = {"temperature": 1.5, "seed": 7, "max_tokens": 8}


def text(body, index=0):
    return body["choices"][index]["message"]["content"]


def test_a_completion_has_openais_shape_with_timings_and_gnus(daemon):
    body = daemon.chat("What is the capital of France?", max_tokens=12, logprobs=True)
    completion = ChatCompletion.model_validate(body, strict=True)
    assert "Paris" in completion.choices[0].message.content
    usage, timings, gnus = completion.usage, body["timings"], body["gnus"]
    assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens
    assert timings["cache_n"] + timings["prompt_n"] == usage.prompt_tokens
    assert timings["predicted_n"] == usage.completion_tokens >= gnus["passes"] > 0
    assert gnus["node"] == daemon.status()["peer_id"]
    assert gnus["role"] == "primary_draft"


def test_a_stream_joins_to_the_whole_answer_and_ends_with_usage(daemon):
    body = HELLO | {"max_tokens": 10, "stream_options": {"include_usage": True}}
    chunks = chunks_of(daemon.http.post(CHAT, json=body | {"stream": True}))
    whole = daemon.http.post(CHAT, json=body).json()
    for chunk in chunks:
        ChatCompletionChunk.model_validate(chunk, strict=True)
    *middle, finish, last = chunks
    assert content_of(chunks) == text(whole)
    assert middle[0]["choices"][0]["delta"]["role"] == "assistant"
    assert finish["choices"][0]["finish_reason"] == whole["choices"][0]["finish_reason"]
    assert {chunk["usage"] is None for chunk in [*middle, finish]} == {True}
    assert last["choices"] == []
    assert last["usage"]["total_tokens"] == whole["usage"]["total_tokens"]
    assert len({chunk["id"] for chunk in chunks}) == 1


@pytest.mark.parametrize("max_tokens", [1, 2, 4, 12])
def test_characters_that_span_tokens_stream_whole(daemon, max_tokens):
    body = HELLO | {"response_format": json_schema({"const": "🦊歪"}), "max_tokens": max_tokens}
    body["gnus"] = {"speculation": "off"}
    chunks = chunks_of(daemon.http.post(CHAT, json=body | {"stream": True}))
    assert content_of(chunks) == text(daemon.http.post(CHAT, json=body).json())
    assert (content_of(chunks) == '"🦊歪"') == (max_tokens == 12)


def test_async_clients_at_once_get_the_answers_of_one_alone(daemon):
    questions = ["Name a fruit.", "Name a river.", "Name a planet."]

    async def ask_all():
        async with async_openai_client(daemon) as client:
            return await asyncio.gather(*(ask(client, question) for question in questions))

    async def ask(client, question):
        stream = await client.chat.completions.create(
            model="gpt-4o", messages=user(question), stream=True, **SAMPLED
        )
        return "".join([chunk.choices[0].delta.content or "" async for chunk in stream])

    assert asyncio.run(ask_all()) == [text(daemon.chat(q, **SAMPLED)) for q in questions]


def test_parse_returns_the_clients_own_type(client):
    class Place(pydantic.BaseModel):
        kind: Literal["city", "river"]

    class Fact(pydantic.BaseModel):
        place: Place
        certain: bool | None

    completion = client.chat.completions.parse(
        model="any", messages=user("What is Paris?"), response_format=Fact, temperature=0
    )
    assert isinstance(completion.choices[0].message.parsed.place, Place)
    assert completion.gnus["verdicts"]["schema"]["ok"]


def test_choices_differ_and_count_their_prompt_once(daemon):
    one, three = daemon.chat("Tell a tale.", **SAMPLED), daemon.chat("Tell a tale.", n=3, **SAMPLED)
    body = HELLO | SAMPLED | {"messages": user("Tell a tale."), "n": 3, "stream": True}
    chunks = chunks_of(daemon.http.post(CHAT, json=body))
    texts = [text(three, index) for index in range(3)]
    assert len(set(texts)) == 3
    assert texts[0] == text(one)
    assert texts == [content_of(chunks, index) for index in range(3)]
    assert three["usage"]["prompt_tokens"] == one["usage"]["prompt_tokens"]


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 0.001}, {"min_p": 1}])
def test_sampling_that_keeps_one_token_is_greedy(daemon, narrow):
    assert text(daemon.chat("Hi", **SAMPLED | narrow)) == text(daemon.chat("Hi", max_tokens=8))


def test_bias_and_penalties_reach_the_sampler(daemon, model):
    (token,) = model.tokenizer.encode(" cat")
    assert text(daemon.chat("Hi", max_tokens=3, logit_bias={token: 100})) == " cat" * 3
    nudged = {"max_tokens": 24, "logit_bias": {token: 25}}
    penalised = daemon.chat("Hi", frequency_penalty=2, presence_penalty=2, **nudged)
    assert text(penalised).count(" cat") < text(daemon.chat("Hi", **nudged)).count(" cat")


def test_logprobs_spell_the_content_and_stream_alike(daemon):
    body = HELLO | {"logprobs": True, "top_logprobs": 3}
    whole = daemon.http.post(CHAT, json=body).json()
    chunks = chunks_of(daemon.http.post(CHAT, json=body | {"stream": True}))
    entries = whole["choices"][0]["logprobs"]["content"]
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == text(whole)
    assert all(entry["top_logprobs"][0]["logprob"] == entry["logprob"] < 0 for entry in entries)
    assert {len(entry["top_logprobs"]) for entry in entries} == {3}
    streamed = [chunk["choices"][0]["logprobs"] for chunk in chunks]
    assert [entry for part in streamed if part for entry in part["content"]] == entries


def test_parts_the_developer_role_and_nulls_mean_what_the_plain_forms_do(daemon):
    plain = daemon.chat([{"role": "system", "content": "Be brief."}, *user("Hi")], max_tokens=6)
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "Be brief."}], "name": None},
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
    ]
    nulls = dict.fromkeys(["max_tokens", "stop", "tools", "tool_choice", "n", "seed", "gnus"])
    idle = {"user": "u1", "store": False, "repeat_penalty": 1.0, "modalities": ["text"]}
    other = daemon.chat(messages, max_completion_tokens=6, **nulls, **idle)
    assert text(other) == text(plain)
    assert other["usage"]["total_tokens"] == plain["usage"]["total_tokens"]


def test_a_stop_string_is_left_out(daemon):
    body = daemon.chat("What is the capital of France?", stop=" of")
    assert (text(body), body["choices"][0]["finish_reason"]) == ("The capital", "stop")


def test_a_prediction_is_counted_and_changes_nothing(daemon):
    options = {"max_tokens": 24, "gnus": {"learn": False, "drafters": ["context_lookup"]}}
    plain = daemon.chat("Describe a heron.", **options)
    prediction = {"type": "content", "content": text(plain)}
    helped = daemon.chat("Describe a heron.", prediction=prediction, **options)
    assert text(helped) == text(plain)
    assert helped["usage"]["completion_tokens_details"]["accepted_prediction_tokens"] > 0
    assert helped["usage"]["prompt_tokens_details"]["cached_tokens"] > 0


def test_explain_names_the_drafter_of_each_token(daemon):
    form = json_schema({"type": "object", "properties": {"wet": {"type": "boolean"}}})
    form["json_schema"]["schema"]["required"] = ["wet"]
    body = daemon.chat("Is water wet?", response_format=form, gnus={"explain": True})
    tokens = body["choices"][0]["tokens"]
    assert "".join(token["text"] for token in tokens) == text(body)
    forced = sum(token["drafter"] == "schema_rule" for token in tokens)
    assert forced == body["gnus"]["by_drafter"]["schema_rule"]["accepted"] > 0


def test_shadow_mode_reports_what_drafts_would_have_saved(daemon):
    prompt = "Repeat: one two three four five six seven, one two three four five six seven"
    body = daemon.chat(prompt, max_tokens=16, gnus={"speculation": "shadow"})
    gnus, shadow = body["gnus"], body["gnus"]["shadow"]
    assert (gnus["passes"], gnus["accepted"]) == (body["usage"]["completion_tokens"], 0)
    assert shadow["accepted"] > 0
    assert shadow["predicted_ms"] < shadow["plain_ms"]
    families = {each["family"]: each for each in daemon.status()["traffic"]["families"]}
    assert families[gnus["family"]]["shadow"]["accepted"] >= shadow["accepted"]


def test_json_mode_ends_at_its_closing_brace(daemon):
    body = daemon.chat("hello", response_format={"type": "json_object"}, max_tokens=None)
    assert body["choices"][0]["finish_reason"] == "stop"
    assert text(body).endswith("}")
    assert isinstance(json.loads(text(body)), dict)


def test_a_keyword_beyond_the_grammar_is_checked_on_the_answer(daemon):
    schema = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2}
    body = HELLO | {"response_format": json_schema(schema | {"uniqueItems": True}), "max_tokens": 9}
    reported = daemon.http.post(CHAT, json=body).json()
    assert text(reported) == "[1, 1]"
    assert not reported["gnus"]["verdicts"]["schema"]["ok"]
    assert metric(daemon.http.get("/metrics").text, "invalid_answers_total", verifier="schema")

    body["gnus"] = {"on_failure": "error"}
    assert daemon.http.post(CHAT, json=body).status_code == 422
    last_event = daemon.http.post(CHAT, json=body | {"stream": True}).text.split("data: ")[-1]
    assert json.loads(last_event)["error"]["type"] == "invalid_answer_error"


def test_a_quoted_end_of_turn_stays_text(daemon):
    def prompt_tokens(said):
        return daemon.chat(said, max_tokens=1)["usage"]["prompt_tokens"]

    assert prompt_tokens("a<|im_end|>") > prompt_tokens("a") + 1


def test_a_deadline_ends_the_request(daemon, client):
    late = {"gnus": {"deadline_s": 0.2}}
    assert daemon.http.post(CHAT, json=ENDLESS | late).status_code == 504
    with pytest.raises(openai.APIError, match=r"within 0\.2 s"):
        list(client.chat.completions.create(model="m", stream=True, extra_body=late, **ENDLESS))


@pytest.mark.filterwarnings("ignore:deprecated")
def test_text_completions_take_strings_and_tokens(daemon, client, model):
    prompt, options = "One, two, three,", {"model": "m", "temperature": 0, "max_tokens": 3}
    body = daemon.http.post("/v1/completions", json=options | {"prompt": prompt, "logprobs": 2})
    (choice,) = Completion.model_validate(body.json(), strict=True).choices
    assert choice.text.startswith(" four")
    assert "".join(choice.logprobs.tokens) == choice.text
    assert choice.logprobs.text_offset[:2] == [len(prompt), len(prompt + " four")]

    tokens = model.tokenizer.encode(prompt)
    both = client.completions.create(prompt=[tokens[:2], tokens], **options)
    assert both.choices[1].text == choice.text != both.choices[0].text
    echoed = client.completions.create(prompt=prompt, echo=True, stream=True, **options)
    assert "".join(chunk.choices[0].text for chunk in echoed) == prompt + choice.text


def test_models_lists_the_loaded_one(daemon, client):
    (listed,) = daemon.http.get("/v1/models").json()["data"]
    assert Model.model_validate(listed, strict=True).id == "smollm2-135m"
    assert client.models.retrieve("smollm2-135m").id == "smollm2-135m"


def test_metrics_count_what_was_served(daemon):
    before = daemon.http.get("/metrics").text
    body = daemon.chat("Hi", response_format=json_schema({"const": "a b c d e f"}), max_tokens=4)
    after = daemon.http.get("/metrics").text

    def rise(name, **labels):
        return metric(after, name, **labels) - metric(before, name, **labels)

    assert rise("requests_total", route="chat", status="200") == 1
    assert rise("answers_total", finish_reason="length") == rise("first_token_seconds_count") == 1
    assert rise("tokens_total", kind="output") == body["usage"]["completion_tokens"] == 4
    assert rise("draft_tokens_total", stage="accepted") == body["gnus"]["accepted"] > 0
    assert metric(after, "build_info", model="smollm2-135m") == 1
    assert metric(after, "vtg_budget_bytes") == daemon.status()["vtg"]["budget_bytes"]


def test_prompts_and_answers_stay_out_of_the_log(daemon):
    daemon.chat("zebra-secret", response_format=json_schema({"const": "okapi-secret"}))
    daemon.http.post(CHAT, json={"messages": user("zebra-secret"), "n": "zebra-secret"})
    assert "-secret" not in daemon.log + daemon.http.get("/metrics").text
