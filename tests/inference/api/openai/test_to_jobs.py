"""What a body's fields, and the node's defaults, make of a job."""

import json

import pytest

from gnusnode.inference.api.bodies import read_body
from gnusnode.inference.api.openai.schemas import ChatRequest
from gnusnode.inference.api.openai.to_jobs import RequestDefaults, parse_chat
from gnusnode.inference.api.settings import ApiSettings
from gnusnode.inference.model.sampling import RecommendedSampling
from gnusnode.inference.model.settings import ModelSettings
from tests.support.http_clients import WEATHER, user

JSON = {"response_format": {"type": "json_object"}}
RECOMMENDED = RecommendedSampling(temperature=0.7, top_p=0.8, top_k=20)


def job_of(fields, **settings):
    body = read_body(ChatRequest, json.dumps({"messages": user("Hi")} | fields).encode())
    defaults = RequestDefaults("default", ApiSettings(), ModelSettings(**settings), RECOMMENDED)
    return parse_chat(body, defaults).jobs[0]


@pytest.mark.parametrize(
    ("fields", "temperature"),
    [
        (JSON, 0),
        (JSON | {"n": 1}, 0),
        ({"tools": [WEATHER]}, 0),
        (JSON | {"temperature": 1.5}, 1.5),
        (JSON | {"seed": 3}, 0.7),
        (JSON | {"n": 2}, 0.7),
        ({"tools": [WEATHER], "tool_choice": "none"}, 0.7),
        ({}, 0.7),
    ],
)
def test_json_and_calls_are_greedy_unless_the_request_asks_for_variety(fields, temperature):
    assert job_of(fields).sampling.temperature == temperature


def test_the_operators_sampling_beats_the_models_even_for_json():
    sampling = job_of(JSON, temperature=0.3, top_k=5).sampling
    assert (sampling.temperature, sampling.top_k, sampling.top_p) == (0.3, 5, 0.8)


@pytest.mark.parametrize(
    ("fields", "limit"),
    [({}, 1024), ({"max_tokens": -1}, None), ({"n_predict": 7}, 7), ({"max_tokens": 9.0}, 9)],
)
def test_a_limit_on_tokens_means_what_its_sender_does(fields, limit):
    assert job_of(fields).max_tokens == limit


@pytest.mark.parametrize(
    ("fields", "window"),
    [
        ({"repeat_penalty": 1.1}, 64),
        ({"repeat_penalty": 1.1, "repeat_last_n": 8}, 8),
        ({"repetition_penalty": 1.1}, -1),
    ],
)
def test_a_repeat_penalty_has_the_window_of_the_server_that_named_it(fields, window):
    sampling = job_of(fields).sampling
    assert (sampling.repeat_penalty, sampling.repeat_last_n) == (1.1, window)


def test_history_may_hold_thoughts_and_arguments_as_an_object():
    call = {"function": {"name": "f", "arguments": {"city": "Tromsø"}}}
    turns = [{"role": "assistant", key: "Hm."} for key in ("reasoning_content", "reasoning")]
    messages = job_of({"messages": [*turns, {"role": "assistant", "tool_calls": [call]}]}).messages
    assert [message.reasoning for message in messages] == ["Hm.", "Hm.", ""]
    assert messages[2].tool_calls[0].arguments == '{"city": "Tromsø"}'


def test_thinking_and_specialists_reach_the_job():
    gnus = {"specialist": False, "min_confidence": 0.9}
    thinking = {"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}}
    job = job_of({"model": "venues", "gnus": gnus} | thinking)
    assert (job.model, job.options.specialist, job.options.min_confidence) == ("venues", False, 0.9)
    assert (job.reasoning_effort, job.template_args) == ("low", {"enable_thinking": False})
    assert job.parallel_tool_calls is None


@pytest.mark.parametrize(
    ("sent", "read"),
    [
        ("cut \ud83d", "cut \ufffd"),
        ("\ude00 cut", "\ufffd cut"),
        ("\ud83d😀\ude00", "\ufffd😀\ufffd"),
        ("\\ud83d\ude00 \\\ud83d", "\\ud83d\ufffd \\\ufffd"),
    ],
    ids=["end", "start", "around-a-whole-one", "after-backslashes"],
)
def test_half_an_emoji_becomes_the_replacement_character(sent, read):
    assert job_of({"messages": user(sent)}).messages[0].content == read
