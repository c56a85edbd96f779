# ruff: noqa: RUF001
import pytest

from gnusnode.teaching.examples.example import Example
from gnusnode.teaching.examples.judge import Field, judge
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


def verdicts(wanted, got):
    """Of two texts as whole answers, in JSON, and as arguments under each kind of label."""
    accept = [{"name": "f", "arguments": {"a": [wanted]}}]
    cases = [
        (example("?", {"a": [{"b": wanted}]}), saying({"a": [{"b": got}]})),
        (example("?", calling(f={"a": wanted})), calling(f={"a": got})),
        (Example("", "", chat("?"), accept=accept), calling(f={"a": got})),
        (Example("", "", chat("?"), expect={"a": wanted}), saying({"a": got})),
        (example("?", saying(wanted)), saying(got)),
    ]
    are_texts = isinstance(wanted, str) and isinstance(got, str)
    return {judge(*case).right for case in (cases if are_texts else cases[:-1])}


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("5 mm", ".5 mm"),
        ("5", ",5"),
        ("5", "-5"),
        ("5", "5%"),
        ("1.5", "1,5"),
        ("5", "5!"),
        ("n", "n!"),
        ("6'", '6"'),
        ("6′", "6″"),
        ("6", "6'"),
        ("f", "f'"),
        ("!=", "="),
        ("done", "!done"),
        ("?", ""),
        ("?", "!"),
        ("。", "？"),
        (".", ".."),
        (" ", "\t"),
        ("env", ".env"),
        ("git add", "git add ."),
        ("src/", "src/.."),
        ("WHERE id =", "WHERE id = ?"),
        ("C", "C#"),
        ("10²", "102"),
        ("1½", "11⁄2"),
        ("5 mW", "5 MW"),
        ("8 Mb", "8 MB"),
        ("5 mg", "5 Mg"),
        ("5 ms", "5mS"),
        ("5 m", "5 M"),
        ("2 mm", "the 2 mM"),
        ("3 nm", "3 Nm"),
        ("mW", "MW"),
        ("1.1", "1.10"),
        ("if a:\n    b()\n    c()", "if a:\n    b()\nc()"),
        ("sí", "si"),
        ("sık", "sik"),
        ("мой", "мои"),
        ("かき", "かぎ"),
        ("काम।", "कम।"),
        ("👍", "👎"),
        (1, True),
        (0, False),
        (1.0, True),
        ([0], [False]),
        (1, "1"),
        (0, None),
        (False, None),
        (2**53, 2**53 + 1),
        ([1, 2], [2, 1]),
    ],
)
def test_a_difference_in_meaning_is_wrong(one, other):
    assert verdicts(one, other) == verdicts(other, one) == {False}


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("42", "42."),
        ("42", "４２"),
        ("42", "٤٢"),
        ("true", "True."),
        ("caf\u00e9", "cafe\u0301"),
        ("\ud55c", "\u1112\u1161\u11ab"),
        ("正常", "正常。"),
        ("正常", "「正常！」"),
        ("ガス", "ｶﾞｽ｡"),
        ("it's", "it’s"),
        ("-5", "−5"),
        ("6'", "6′."),
        ("3-4", "3–4"),
        ("sí", "¡Sí!"),
        ("qué", "“¿Qué?”"),
        ("oui", "«\u00a0Oui\u202f!\u00a0»"),
        ("ja", "„Ja“."),
        ("Straße", "STRASSE"),
        ("οδος", "ΟΔΟΣ"),
        ("istanbul", "İstanbul"),
        ("kapalı", "KAPALI"),
        ("हाँ", "हाँ।"),
        ("نعم", "\u200fنعم؟"),
        ("file", "\ufb01le"),
        ("5 µm", "5 μm"),
        ("8 MB", "8 mb"),
        ("5kg", "5 KG"),
        ("5 ml", "5 mL"),
        ("20 °C", "20°C"),
        ("5 pm", "5PM"),
        ("m", "M"),
        ("one\ntwo", " one two\n"),
        ("C++", "c++."),
        ("?", " ? "),
        ("❤", "❤\ufe0f"),
        (4, 4.0),
        ("", None),
    ],
)
def test_another_way_to_write_the_same_is_right(one, other):
    assert verdicts(one, other) == verdicts(other, one) == {True}


def test_an_answer_that_must_be_json_is_not_read_as_a_sentence():
    number = {"type": "json_schema", "json_schema": {"schema": {"type": "number"}}}
    assert judge(example("?", "42", response_format=number), saying("42.0")).right
    assert not judge(example("?", "42", response_format=number), saying("42.")).right
    assert not judge(example("?", "1"), saying("true")).right


def test_two_values_of_one_enum_are_never_the_same():
    tools = [tool("play", chords={"items": {"enum": ["AM", "Am"]}})]
    case = example("?", calling(play={"chords": ["Am"], "style": "Folk"}), tools=tools)
    assert wrong(case, calling(play={"chords": ["AM"], "style": "folk"})) == ["chords"]


def test_accepted_calls_are_right_if_any_pairing_fits():
    accept = [{"name": "dim", "arguments": {"level": levels}} for levels in ([1, 2], [1])]
    case = Example("", "", chat("?"), accept=accept)
    assert judge(case, calling(("dim", {"level": 1}), ("dim", {"level": 2}))).right


def test_a_call_that_nobody_wanted_and_broken_json_are_wrong():
    assert wrong(example("?", "yes"), calling(dim={}) | {"content": "yes"}) == ["(tool)"]
    assert wrong(Example("", "", chat("?"), expect={"note": None}), saying("{")) == ["note"]
    assert wrong(Example("", "", chat("?"), expect={"tool": "dim"}), calling(Dim={})) == ["tool"]
