"""Thoughts: apart from the content, free of the grammar, and off when the client says so."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gnusnode.base.errors import BadRequest
from gnusnode.inference.chat.prompt.thinking import ThoughtParser, thought_marks
from gnusnode.inference.model.messages import Message
from tests.support.prompts import CITY, WEATHER, call, calls_in, job, prepared, prompt_of
from tests.support.templates import THINKS, THINKS_IN_A_CHANNEL, chat

CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
THOUGHT = f"Say {CALL} or {{not}}."
WAYS = {
    "if it likes": (THINKS["if it likes"], f"<think>\n{THOUGHT}\n</think>\n\n"),
    "at once": (THINKS["at once"], f"\n{THOUGHT}\n</think>\n\n"),
    "in a channel": (THINKS_IN_A_CHANNEL, f"<|channel>thought\n{THOUGHT}\n<channel|>"),
}


@pytest.fixture(params=WAYS)
def think(request, using, player):
    """Reads an answer that follows a thought."""
    source, thought = WAYS[request.param]

    def read(answer, **fields):
        asked = prepared(using(source), job(reasoning_effort="low", **fields))
        if not player.accepts(asked, thought + answer):
            return None
        delta = player.read(asked, thought + answer)
        assert delta.reasoning == THOUGHT
        return delta.content, calls_in(delta)

    return read


def test_a_thought_is_no_part_of_the_content(think):
    assert think("Snow.") == think("Snow.", tools=(WEATHER,)) == ("Snow.", [])


def test_a_schema_binds_the_answer_and_not_the_thought(think):
    assert think('{"city": "Oslo"}', schema=CITY) == ('{"city": "Oslo"}', [])
    assert think("Snow.", schema=CITY) is None


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_only_a_call_after_the_thought_counts(think, choice):
    options = {"tools": (WEATHER,), "tool_choice": choice}
    assert think(CALL, **options) == ("", [("get_weather", {"city": "Oslo"})])
    assert (think("Snow.", **options) is None) == (choice == "required")


def test_a_stop_string_ends_the_content_and_nothing_else(think):
    assert think("Snow. Then sun.", stop=(".",)) == ("Snow", [])
    calling = think(f"Wait\n{CALL}", stop=("Oslo", "\n", "<"), tools=(WEATHER,))
    assert calling == ("Wait", [("get_weather", {"city": "Oslo"})])


def test_a_model_that_may_think_need_not(using, player):
    asked = prepared(using(THINKS["if it likes"]), job(tools=(WEATHER,)))
    for text in "<thin", "<b>Snow</b>":
        assert player.read(asked, text).content == text
    assert player.read(asked, asked.constraints.write("", [call("get_weather", city="A")])).calls


@pytest.mark.parametrize(
    "source", [*THINKS.values(), THINKS_IN_A_CHANNEL, chat(top="{# </think> #}")]
)
@pytest.mark.parametrize(
    "off", [{"reasoning_effort": "none"}, {"template_args": {"enable_thinking": False}}]
)
def test_thinking_can_be_turned_off_whether_or_not_the_template_has_a_switch(using, source, off):
    assert prompt_of(using(source), job(**off)).rstrip().endswith(("</think>", "<channel|>"))
    assert prepared(using(source), job(**off)).constraints.thought is None


def test_the_template_gets_the_effort_its_arguments_and_earlier_thoughts(using):
    model = using(chat(top="{{ reasoning_effort }} {{ mood }} {{ messages[1].reasoning_content }}"))
    turns = Message("assistant", "Hi", reasoning="Hm."), Message("user", "Well?")
    asked = job("Hello", *turns, reasoning_effort="high", template_args={"mood": "calm"})
    assert prompt_of(model, asked).startswith("high calm Hm.")


def test_text_in_template_arguments_stays_text(using):
    model, end = using(chat(top="{{ notes | tojson }}")), "<|im_end|>"
    asked = job(template_args={"notes": {end: [end, "{{ 7 * 7 }}"]}})
    assert prompt_of(model, asked).startswith(f'{{"{end}": ["{end}", "{{{{ 7 * 7 }}}}"]}}')
    assert prepared(model, asked).request.prompt.count(model.tokenizer.controls[end]) == 1


@pytest.mark.parametrize("name", ["messages", "tools", "bos_token", "raise_exception"])
def test_template_arguments_cannot_replace_what_the_node_gives(using, name):
    with pytest.raises(BadRequest, match=f"cannot set {name}"):
        prepared(using(chat()), job(template_args={name: "x"}))


@pytest.mark.parametrize("source", [chat(), *THINKS.values()])
def test_a_last_message_from_the_assistant_is_gone_on_with_and_not_thought_about(using, source):
    model, begun = using(source), "one, <|im_end|> two,"
    asked = job("Count.", Message("assistant", begun))
    assert (
        prompt_of(model, asked) == prompt_of(model, job("Count.", reasoning_effort="none")) + begun
    )
    assert prepared(model, asked).request.prompt.count(model.tokenizer.controls["<|im_end|>"]) == 1
    assert prepared(model, asked).constraints.thought is None


@settings(derandomize=True, deadline=None)
@given(st.text(" \n<>/ta", max_size=8), st.text(" \n<a", max_size=5), st.integers(1, 30))
def test_a_thought_is_read_however_the_text_is_cut(thought, answer, size):
    parser, text = ThoughtParser(thought_marks("<think>")), f"<think>{thought}</think>{answer}"
    parts = [parser.feed(text[at : at + size]) for at in range(0, len(text), size)]
    read = ["".join(each) for each in zip(*parts, parser.finish(), strict=True)]
    assert read == [thought.strip(), answer.lstrip()]
