import pytest

from gnusnode.examples.example import Example
from gnusnode.examples.judge import Field, judge
from tests.support.examples import calling, chat, example, saying, tool

TOOLS = [tool("dim"), tool("heat")]


def wrong(case, message):
    return [field.name for field in judge(case, message).fields if not field.right]


@pytest.mark.parametrize(
    ("got", "fields"),
    [
        ({"seats": 4.0, "name": " old  MILL.", "note": None, "more": ""}, []),
        ({"name": "The Old Mill", "seats": "4"}, ["seats"]),
        ({"name": "Mill", "extra": 0}, ["name", "seats", "extra"]),
        ('{"name": "The Old Mill", "seats": 4', ["name", "seats"]),
        ([], ["name", "seats"]),
    ],
)
def test_a_record_is_judged_by_field(got, fields):
    assert wrong(example("?", {"name": "The Old Mill", "seats": 4}), saying(got)) == fields


def test_the_right_tool_with_a_wrong_argument_is_wrong():
    case = example("?", calling(dim={"level": 3, "room": "hall"}), tools=TOOLS)
    assert judge(case, calling(dim={"room": "Hall", "level": 3})).right
    judgement = judge(case, calling(dim={"level": 3}))
    assert not judgement.right
    assert judgement.fields[-1] == Field("room", False, '"hall"', "(absent)")
    assert wrong(case, calling(heat={"level": 9})) == wrong(case, saying("Sure")) == ["(tool)"]


def test_an_answers_calls_come_in_order_and_accepted_calls_in_any():
    one, two = ("dim", {"level": 1}), ("dim", {"level": 2})
    assert wrong(example("?", calling(one, two)), calling(two, one)) == ["level", "level"]
    accept = [{"name": "dim", "arguments": {"level": [level]}} for level in (1, 2)]
    case = Example("", "", chat("?"), accept=accept)
    assert wrong(case, calling(two, one)) == []
    assert wrong(case, calling(two, two)) == ["level"]
    assert wrong(case, calling(two)) == wrong(case, calling(one, two, two)) == ["(tool)"]


@pytest.mark.parametrize(
    ("got", "fields"),
    [
        ({"city": "nyc", "span": [{"days": 2}]}, []),
        ({"city": "New York", "unit": "C", "span": [{"days": 3}]}, []),
        ({"unit": "F", "span": [{"days": 2, "hours": 1}]}, ["city", "unit", "span"]),
        ({"city": "NYC", "span": [], "other": 1}, ["span", "other"]),
    ],
)
def test_accept_lists_the_values_that_count(got, fields):
    arguments = {"city": ["New York", "NYC"], "unit": ["", "C"], "span": [[{"days": [2, 3]}]]}
    case = Example("", "", chat("?"), accept=[{"name": "f", "arguments": arguments}])
    assert wrong(case, calling(f=got)) == fields


def test_where_no_tool_fits_any_words_are_right_and_any_call_is_wrong():
    for case in example("?", "I cannot.", tools=TOOLS), Example("", "", chat("?"), accept=[]):
        assert judge(case, saying("Sorry, no.")).right
        assert wrong(case, calling(dim={})) == ["(tool)"]


def test_plain_text_must_be_the_same_words_also_after_a_tool():
    result = {"messages": [{"role": "tool", "content": "20"}], "tools": TOOLS}
    for case in example("?", "It is 20."), Example("", "", result, saying("It is 20.")):
        assert judge(case, saying("it is  20")).right
        assert wrong(case, saying("It is 21.")) == ["(text)"]


def test_expect_checks_only_the_keys_that_it_has():
    case = Example("", "", chat(""), expect={"tool": "heat", "degrees": 20})
    assert judge(case, calling(heat={"degrees": 20, "room": "hall"})).right
    assert wrong(case, calling(dim={"degrees": 21})) == ["tool", "degrees"]
