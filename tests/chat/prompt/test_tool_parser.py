import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gnusnode.chat.prompt.grammar import OutputConstraints
from gnusnode.chat.prompt.tool_fallback import PLAIN
from gnusnode.chat.prompt.tool_format import ToolCallFormat
from gnusnode.chat.prompt.tool_parser import ToolCallParser
from gnusnode.model.messages import Tool

TOOLS = (Tool("get", "", {}), Tool("get_all", "", {}))
TAGGED = ToolCallFormat('<call>{"name": "', '", "with": ', "}</call>", '}</call>\n<call>{"name": "')

awkward = st.text('"\\{}: a🦊\n', max_size=6)
arguments = st.dictionaries(awkward, awkward | st.dictionaries(awkward, awkward), max_size=2)
calls = st.lists(
    st.tuples(st.sampled_from(["get", "get_all"]), arguments.map(json.dumps)), min_size=1
)


def read(constraints, text, size=1):
    """The content and the calls, having checked that the deltas join to them."""
    reader, content, deltas = ToolCallParser("job", constraints), "", []
    for start in range(0, len(text), size):
        more, parts = reader.feed(text[start : start + size])
        content += more
        deltas += parts
    assert content + reader.finish() == reader.content
    for index, call in enumerate(reader.calls):
        own = [delta for delta in deltas if delta.index == index]
        assert [delta.id for delta in own] == [call.id] + [None] * (len(own) - 1)
        assert "".join(delta.arguments for delta in own) == call.arguments
    return reader.content, [(call.name, call.arguments) for call in reader.calls]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.sampled_from([PLAIN, TAGGED]), calls, st.integers(1, 80), st.booleans())
def test_calls_are_read_however_the_text_is_cut(call_format, made, size, must):
    spelt = call_format.between.join(name + call_format.middle + given for name, given in made)
    text = call_format.opening + spelt + call_format.closing
    assert read(OutputConstraints(call_format, TOOLS, must), text, size) == ("", made)


@pytest.mark.parametrize("size", [1, 100])
def test_a_call_may_follow_prose(size):
    text = 'One <cat> moment.<call>{"name": "get", "with": {}}</call>'
    assert read(OutputConstraints(TAGGED, TOOLS), text, size) == (
        "One <cat> moment.",
        [("get", "{}")],
    )


def test_prose_that_ends_like_the_start_of_a_call_is_content():
    assert read(OutputConstraints(TAGGED, TOOLS), "So 1 <ca") == ("So 1 <ca", [])


@pytest.mark.parametrize("size", [1, 100])
def test_a_reply_loses_its_lead_and_holds_no_calls(size):
    reply = PLAIN.opening + "get: {}"
    assert read(OutputConstraints(PLAIN, TOOLS), PLAIN.reply + reply, size) == (reply, [])


@pytest.mark.parametrize("must", [False, True])
def test_an_answer_cut_off_in_the_opening_has_no_content(must):
    assert read(OutputConstraints(PLAIN, TOOLS, must), PLAIN.opening) == ("", [])
