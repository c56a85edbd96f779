import json

import pytest

from gnusnode.teaching.examples import files
from gnusnode.teaching.examples.example import Example, ExampleError, first_of_each
from gnusnode.teaching.examples.files import parse_example, read_examples
from tests.support.examples import calling, chat, saying, tool, write_lines

ASKED = chat("Dim the café", tools=[tool("dim")])
CALL = {"function": {"name": "dim", "arguments": {"level": 3}}}


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", "\n \n", "\n\ufeff"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, ending):
    lines = [{"id": "a", "family": "math", "request": chat("1+1")}, chat("line\u2028break")]
    text = ending.join(json.dumps(line, ensure_ascii=False) for line in lines)
    (path := tmp_path / "mine.test.jsonl").write_bytes(text.encode("utf-8-sig"))
    assert [(each.family, each.request) for each in read_examples([path])] == [
        ("math", chat("1+1")),
        ("mine", chat("line\u2028break")),
    ]


@pytest.mark.parametrize(
    "line",
    [
        {"request": ASKED, "answer": calling(dim={"level": 3})},
        {"request": ASKED, "answer": {"tool_calls": [CALL]}},
        ASKED | {"id": 7, "answer": {"role": "assistant", "content": None, "tool_calls": [CALL]}},
        ASKED | {"messages": [*ASKED["messages"], {"role": "assistant", "tool_calls": [CALL]}]},
    ],
)
def test_every_form_of_a_call_reads_alike_and_is_written_back_whole(line):
    read = parse_example(line)
    assert (read.request, read.answer) == (ASKED, calling(dim={"level": 3}))
    assert parse_example(read.line()) == read


@pytest.mark.parametrize(
    "answer",
    [
        '{"role": "cook"}',
        {"role": "cook"},
        {"content": {"role": "cook"}},
        {"role": "assistant", "content": [{"type": "text", "text": '{"role": "cook"}'}]},
        {"content": [{"type": "thinking"}, {"type": "text", "text": '{"role": "cook"}'}]},
        {"role": "assistant", "content": '{"role": "cook"}', "tool_calls": None},
    ],
)
def test_every_form_of_content_reads_alike(answer):
    assert parse_example(chat("?") | {"answer": answer}).answer == saying({"role": "cook"})


def test_where_json_is_asked_for_earlier_turns_in_words_are_not_answers():
    said = ["Hello", "Which city?", "Oslo", '{"city": "Oslo"}', "No, Bergen", '{"city": "Bergen"}']
    messages = [
        {"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(said)
    ]
    line = {"messages": messages, "response_format": {"type": "json_object"}}
    assert [turn.content for turn in parse_example(line).turns()] == said[3::2]


def test_a_conversation_has_a_turn_for_each_answer_with_weight():
    messages = [
        saying("Welcome"),
        {"role": "user", "content": "Dim it"},
        {"role": "assistant", "tool_calls": [CALL]},
        {"role": "tool", "content": {"ok": True}},
        saying("Oops") | {"weight": 0},
        {"role": "user", "content": "Well?"},
        saying("Done"),
    ]
    first, last = parse_example({"messages": messages}).turns()
    assert (first.question, first.answer) == ("Dim it", calling(dim={"level": 3}))
    assert (last.question, last.content) == ("Well?", "Done")
    assert last.request["messages"][2]["tool_calls"][0]["function"]["arguments"] == '{"level": 3}'
    assert last.request["messages"][3]["content"] == '{"ok": true}'


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"{", "not JSON"),
        (b'{"messages": [{"content": NaN}]}', "not JSON"),
        (b"[" * 5000, "not JSON"),
        (b'"caf\xe9"', "not UTF-8"),
        (b"[]", "list of `messages`"),
        (b'{"request": {"messages": []}}', "list of `messages`"),
        (b'{"messages": [{}], "tools": [{}]}', "`tools`"),
        (b'{"messages": [{"tool_calls": [1]}]}', "`tool_calls`"),
        (b'{"messages": [{}], "expect": "x"}', "`expect`"),
        (b'{"messages": [{}], "accept": [{"name": "f", "arguments": {"a": 1}}]}', "`accept`"),
        (json.dumps(ASKED | {"answer": calling(dim=[3])}).encode(), "arguments of dim"),
        (b'{"messages": [{"content": [{"type": "text", "value": "Hi"}]}]}', "no `text`"),
        (b'{"messages": [{}, {"role": "assistant", "content": [{"type": "text"}]}]}', "no `text`"),
        (b'{"messages": [{}], "answer": {"content": [{"type": "text", "text": 1}]}}', "no `text`"),
        (b" " * 9000, "longer than"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_line_is_named(tmp_path, monkeypatch, line, cause):
    monkeypatch.setattr(files, "MAX_LINE", 8000)
    (path := tmp_path / "bad.jsonl").write_bytes(json.dumps(chat("ok")).encode() + b"\n\n" + line)
    with pytest.raises(ExampleError, match=rf"bad\.jsonl, line 3: .*{cause}"):
        read_examples([path])


def test_a_missing_or_empty_file_is_named(tmp_path):
    with pytest.raises(ExampleError, match=r"Cannot read .*absent"):
        read_examples([tmp_path / "absent"])
    with pytest.raises(ExampleError, match="empty holds no requests"):
        read_examples([write_lines(tmp_path / "empty", [])])


def test_the_limit_holds_for_each_family():
    examples = [Example(str(i), "ab"[i % 2], chat("")) for i in range(6)]
    assert [each.id for each in first_of_each(examples, 2)] == ["0", "2", "1", "3"]


def test_a_last_answer_of_weight_0_is_no_label():
    messages = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "No", "weight": 0},
    ]
    assert not parse_example({"messages": messages}).is_labelled
