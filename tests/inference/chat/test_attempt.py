"""Answers that take a second generation, or have a thought, on the real model.

So small a model has no format of its own. A bias towards a format's control token makes it call.
"""

from dataclasses import replace

import pytest

from gnusnode.inference.engine.request import SamplingParams
from gnusnode.inference.model.messages import Message, Tool
from tests.support import templates
from tests.support.chat import answer_of, events_of, job_for, running_chat
from tests.support.prompts import CITY, ORDER, call, calls_in, exchange
from tests.support.vocabularies import with_template

MARK = "<file_sep>"  # a control token that the model has no other use for
MARKED = templates.chat(templates.each_call(MARK + "{{ call.name }} {{ call.arguments | tojson }}"))
PING = Tool("ping", "Check the line.", {})


@pytest.fixture(scope="module")
def marked(model):
    return with_template(model, MARKED)


def endless(model):
    """With an unfamiliar template, the model would often end at once."""
    return tuple((token, -50.0) for token in model.stop_tokens)


def eager(model, *later, tools=(PING,), **given):
    bias = ((model.tokenizer.controls[MARK], 100.0), *endless(model))
    asked = job_for("Is the line up?", tools=tools, parallel_tool_calls=False, stream=True, **given)
    return replace(asked, messages=asked.messages + later, sampling=SamplingParams(logit_bias=bias))


async def test_a_call_that_has_its_result_gives_way_to_words_until_the_user_speaks(marked):
    answered = exchange(call("ping"), result="The line is up.")
    async with running_chat(marked) as chat:
        first = await answer_of(chat, eager(marked))
        second = await answer_of(chat, eager(marked, *answered, max_tokens=6))
        third = await answer_of(chat, eager(marked, *answered, Message("user", "And now?")))
        named = await answer_of(
            chat, eager(marked, *answered, tool_choice="named", named_tool="ping")
        )
    assert calls_in(first) == calls_in(third) == calls_in(named) == [("ping", {})]
    assert second.calls == () and second.content.strip()
    assert marked.tokenizer.decode(token.id for token in second.tokens) == second.content
    assert second.cached_tokens == second.prompt_tokens - 1


async def test_the_same_tool_is_called_again_with_other_arguments(marked):
    rome = Tool("weather", "", CITY | {"properties": {"city": {"const": "Rome"}}})
    async with running_chat(marked) as chat:
        again = eager(marked, *exchange(call("weather", city="Oslo")), tools=(rome,))
        assert calls_in(await answer_of(chat, again)) == [("weather", {"city": "Rome"})]


async def test_a_required_call_is_a_repeat_only_if_there_is_no_other_tool(marked):
    async with running_chat(marked) as chat:
        for used, tools, expected in [
            (PING, (PING, ORDER), ORDER),
            (ORDER, (PING, ORDER), PING),
            (PING, (PING,), PING),
        ]:
            asked = eager(marked, *exchange(call(used.name)), tools=tools, tool_choice="required")
            assert calls_in(await answer_of(chat, asked)) == [(expected.name, {})]


async def test_a_reply_in_the_fallback_format_can_be_resumed_on_another_node(model):
    (ask,) = model.tokenizer.encode(" ask")
    asked = job_for("Who wrote Hamlet?", tools=(PING,), stream=True, max_tokens=8)
    asked = replace(asked, sampling=SamplingParams(logit_bias=((ask, 8.0),)))
    async with running_chat(model) as chat:
        whole = await answer_of(chat, asked)
        given = tuple(token.id for token in whole.tokens[:3])
        deltas, resumed = await events_of(chat, replace(asked, resume=given))
    rest = "".join(delta.content for delta in deltas)
    assert model.tokenizer.decode(given) + rest == resumed.content == whole.content


async def test_a_thought_streams_apart_from_the_content_and_passes_stop_strings(model):
    thinker = with_template(model, templates.THINKS["at once"])
    asked = job_for("Name three fruits.", stream=True, stop=(" ",), max_tokens=8)
    asked = replace(asked, sampling=SamplingParams(logit_bias=endless(model)))
    async with running_chat(thinker) as chat:
        deltas, thought = await events_of(chat, asked)
        direct = await answer_of(chat, replace(asked, reasoning_effort="none"))
    assert "".join(delta.reasoning for delta in deltas) == thought.reasoning
    assert " " in thought.reasoning and thought.content == ""
    assert (thought.finish_reason, direct.finish_reason, direct.reasoning) == ("length", "stop", "")
