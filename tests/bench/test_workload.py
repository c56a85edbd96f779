import json

import pytest

from gnusnode.bench import builtin_workload
from gnusnode.bench.workload import (
    BenchError,
    BenchRequest,
    first_of_each,
    is_right,
    primers,
    read_cases,
)


def chat(user, system=None, **more):
    first = [{"role": "system", "content": system}] if system else []
    return {"messages": [*first, {"role": "user", "content": user}], **more}


def test_labelled_and_bare_requests_are_read_from_a_windows_file(tmp_path):
    lines = [{"id": "a", "family": "math", "request": chat("1+1")}, chat("line\u2028break")]
    text = "\r\n\r\n".join(json.dumps(line, ensure_ascii=False) for line in lines)
    (path := tmp_path / "mine.test.jsonl").write_bytes(text.encode("utf-8-sig"))
    assert read_cases([path]) == [
        BenchRequest("a", "math", chat("1+1")),
        BenchRequest("mine.test.jsonl:3", "mine", chat("line\u2028break")),
    ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"{", "not JSON"),
        (b'"\xff"', "UTF-8"),
        (b"[]", "list of `messages`"),
        (b'{"request": {"messages": []}}', "list of `messages`"),
        (b'{"messages": [{}], "tools": [{}]}', "`tools`"),
        (b'{"request": {"messages": [{}]}, "expect": "x"}', "`expect`"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, cause):
    (path := tmp_path / "bad.jsonl").write_bytes(json.dumps(chat("fine")).encode() + b"\n" + line)
    with pytest.raises(BenchError, match=rf"bad\.jsonl, line 2: .*{cause}"):
        read_cases([path])


def test_the_limit_holds_for_each_family():
    cases = [BenchRequest(str(i), "ab"[i % 2], chat("")) for i in range(6)]
    assert [case.id for case in first_of_each(cases, 2)] == ["0", "2", "1", "3"]


def test_only_shared_system_prompts_are_primed_and_without_their_questions():
    cases = [BenchRequest(q, "f", chat(q, system)) for q, system in zip("xyz", "AAB", strict=True)]
    assert [case.request for case in primers(cases)] == [chat(".", "A", max_tokens=1)]


def test_an_id_may_name_the_right_tool():
    tools = [{"function": {"name": name}} for name in ("play", "play_music")]
    named = BenchRequest("toolcall-PlayMusic-7", "f", chat("", tools=tools))
    assert [is_right(named, tool, "{}") for tool in ("play_music", "play", None)] == [
        True,
        False,
        False,
    ]
    assert is_right(BenchRequest("toolcall-7", "f", named.request), "play", "{}") is None


def test_an_extracted_name_must_be_in_its_sentence():
    schema = {"json_schema": {"schema": {"properties": {"name": {"type": "string"}}}}}
    case = BenchRequest("1", "f", chat("The Anchor is a pub.", response_format=schema))
    answers = ['{"name": "the anchor"}', '{"name": "unknown"}', '{"name": ""}', '{"name": "The']
    assert [is_right(case, None, answer) for answer in answers] == [True, False, False, False]


def test_expect_checks_the_tool_and_its_arguments():
    case = BenchRequest("1", "f", chat(""), {"tool": "heat", "degrees": 20})
    assert is_right(case, "heat", '{"degrees": 20, "room": "hall"}')
    assert not is_right(case, "heat", '{"degrees": 21}')


def test_the_sample_never_measures_what_it_warms_on():
    digests = [
        case.prompt_digest for case in builtin_workload.measured() + builtin_workload.warming()
    ]
    assert len(set(digests)) == len(digests)
