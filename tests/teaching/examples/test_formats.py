"""Other trainers' files and logs, and the marks that mask a turn."""

import json

import pytest

from gnusnode.teaching.dataset import split_turns
from gnusnode.teaching.examples.files import parse_example, read_files
from tests.support.examples import calling, saying, tool, write_lines

ASKED = {
    "messages": [{"role": "system", "content": "Sort."}, {"role": "user", "content": "A\n\nB"}]
}
SYSTEM, USER = ASKED["messages"]
SHAREGPT = [{"from": "human", "value": "A\n\nB"}, {"from": "gpt", "value": "late"}]


@pytest.mark.parametrize(
    "line",
    [
        {"system": "Sort.", "conversations": SHAREGPT},
        {"system": "Sort.", "instruction": "A", "input": "B", "output": "late"},
        {"system": "Sort.", "prompt": "A\n\nB", "completion": "late"},
        {"system": "Sort.", "messages": [USER, saying("late")]},
        {"prompt": [SYSTEM, USER], "completion": [saying("late")], "label": True},
        {"prompt": [SYSTEM, USER], "chosen": "late", "rejected": "early"},
        {"request": ASKED, "response": {"choices": [{"message": saying("late")}]}},
        {"request": json.dumps(ASKED), "response": json.dumps({"message": saying("late")})},
        ASKED | {"response": "late"},
        {"messages": [SYSTEM, USER | {"tool_calls": None}, saying("late")], "tools": None},
    ],
)
def test_each_form_reads_alike_in_lines_and_in_an_array(tmp_path, line):
    line = line | {"source": "mail"}
    (array := tmp_path / "all.json").write_text(json.dumps([line], indent=2), "utf-8-sig")
    read = read_files([write_lines(tmp_path / "all.jsonl", [line]), array])
    assert [(each.request, each.answer) for each in read.examples] == [(ASKED, saying("late"))] * 2
    assert read.notes[0].endswith("keys that were not read: `source`.")


@pytest.mark.parametrize(
    "line",
    [
        {"prompt": "A", "completion": "rude", "label": False},
        {"request": ASKED, "answer": "rude", "label": False},
        {"request": ASKED, "response": {"error": {"message": "busy"}}},
        {"request": ASKED, "response": {"choices": [{"message": {}, "finish_reason": "length"}]}},
    ],
)
def test_a_bad_or_failed_answer_is_not_taught(line):
    assert parse_example(line).turns() == []


def test_tools_as_text_and_padded_arguments_read_as_they_were_before_export():
    call = {"function": {"name": "dim", "arguments": {"level": 3, "colour": None}}}
    answer = {"role": "assistant", "content": None, "tool_calls": [call]}
    read = parse_example({"messages": [USER, answer], "tools": json.dumps([tool("dim")])})
    assert (read.request["tools"], read.answer) == ([tool("dim")], calling(dim={"level": 3}))


@pytest.mark.parametrize("mask", [{"weight": 0}, {"loss_mask": 0}, {"training": False}])
@pytest.mark.parametrize("ending", [[], [{"role": "tool", "content": "ok"}]])
def test_only_unmasked_turns_reach_training(mask, ending):
    def line(number):
        first = [{"role": "user", "content": f"Hi {number}"}, saying("wrong") | mask]
        return {"messages": [*first, USER, saying("right"), USER, saying("wrong") | mask, *ending]}

    training, held_back = split_turns([parse_example(line(number)) for number in range(8)])
    assert [each.content for each in training + held_back] == ["right"] * 8
