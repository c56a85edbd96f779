import json

import pytest
import trio

from gnusnode.base.errors import first_error
from gnusnode.teaching.examples.client import ServerError
from gnusnode.teaching.examples.files import read_examples
from gnusnode.teaching.examples.label import label
from tests.support.examples import example, json_format, saying, scripted_server

FORM = json_format(size={"type": "integer"})


def run(texts, url, path, **options):
    examples = [example(text, response_format=FORM) for text in texts]
    return trio.run(lambda: label([example("known", "yes"), *examples], url, path, **options))


def sized(text):
    return saying({"size": len(text)})


def test_answers_are_verified_marked_and_saved(tmp_path, monkeypatch):
    monkeypatch.setenv("TEACHER_API_KEY", "made-up")
    cut = {"choices": [{"message": sized("cut"), "finish_reason": "length"}]}
    script = {"busy": [429, 503, sized("busy")], "bad": [saying({"size": "big"})], "no": [400]}
    script["cut"] = [cut]
    with scripted_server(lambda text: script[text.lower()].pop(0)) as (url, received):
        result = run(["BUSY", "busy", "bad", "no", "cut"], url, tmp_path / "out", model="small")
    assert [(each.content, each.model_labelled) for each in result.examples] == [
        ("yes", None),
        ('{"size": 4}', "small"),
    ]
    assert {(body["model"], head["Authorization"]) for body, head in received} == {
        ("small", "Bearer made-up")
    }
    lines = [json.loads(line) for line in (tmp_path / "out").read_text().splitlines()]
    assert sorted(line.get("problem", "")[:9] for line in lines) == ["", "At /size:", "It was cu"]
    assert "failed a check: 2" in result.notes[1]
    assert "<no>: 400 not now" in result.notes[2]


def test_a_second_run_keeps_corrections_and_asks_only_what_is_new(tmp_path):
    with scripted_server(sized) as (url, received):
        run(["a", "bb"], url, path := tmp_path / "out")
        corrected = path.read_text().replace(r"\"size\": 2", r"\"size\": 7").rstrip()
        path.write_text(corrected)
        result = run(["a", "bb", "ccc"], url, path)
    assert len(received) == 3
    assert [json.loads(each.content)["size"] for each in result.examples[1:]] == [1, 7, 3]
    assert path.read_text().startswith(corrected)
    assert len(read_examples([path])) == 3


@pytest.mark.parametrize(("status", "cause"), [(401, "401 not now"), (400, "refuses every")])
def test_a_teacher_that_answers_nothing_stops_the_run_early(tmp_path, status, cause):
    with scripted_server(lambda _: status) as (url, received), pytest.raises(Exception) as raised:
        run([str(number) for number in range(100)], url, tmp_path / "out")
    assert cause in str(first_error(raised.value))
    assert len(received) < 20


def test_a_file_that_cannot_be_written_is_found_before_any_request(tmp_path):
    with scripted_server(sized) as (url, received), pytest.raises(Exception, match="Cannot write"):
        run(["a"], url, tmp_path / "absent" / "out")
    assert not received


def ending(content, finish_reason="stop", **more):
    return {"choices": [{"message": {"content": content, **more}, "finish_reason": finish_reason}]}


def labels(response, path, question="Which river?"):
    script = {question: response, "other": saying("Po")}
    with scripted_server(script.get) as (url, _):
        found = trio.run(label, [example(text) for text in script], url, path).examples
    return [each.content for each in found if each.question == question]


@pytest.mark.parametrize(
    "content",
    [
        [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]}]
        + [{"type": "text", "text": text} for text in ("Ni", "le")],
        [{"type": "text", "text": "Nile"}, {"type": "reasoning", "text": "Hm"}],
        "\n<think>\nHm\n</think>\n\nNile",
        "<think>Hm</think> <think>Well</think>Nile",
        "Hm\n</think>\n\nNile",
        "[THINK]Hm[/THINK]Nile",
    ],
)
def test_a_thought_is_no_part_of_a_label(tmp_path, content):
    assert labels(ending(content, reasoning_content="Hm"), tmp_path / "out") == ["Nile"]


@pytest.mark.parametrize(
    ("question", "content"),
    [("Which tags?", "Use <think> and </think>."), ("What is </think>?", "</think> ends one.")],
)
def test_a_mark_that_is_only_quoted_stays(tmp_path, question, content):
    assert labels(ending(content), tmp_path / "out", question) == [content]


@pytest.mark.parametrize(
    "response",
    [
        ending("The Ni", "content_filter"),
        ending("The Ni", "model_length"),
        ending("The Ni", "error"),
        ending("<think>Perhaps the Nile"),
        ending([{"type": "thinking", "thinking": "Nile"}]),
        ending([{"type": "text", "value": "Nile"}]),
        ending([]),
        ending("Sorry.", refusal="Sorry."),
        {"error": {"message": "The provider is down"}},
    ],
)
def test_only_a_whole_answer_is_a_label(tmp_path, response):
    assert labels(response, tmp_path / "out") == []


def test_a_teacher_that_thinks_away_the_token_cap_gets_more(tmp_path):
    script = [ending("<think>Hm", "length"), ending("<think>Hm</think>Nile")]
    with scripted_server(lambda _: script.pop(0)) as (url, received):
        [found] = trio.run(label, [example("?", max_tokens=5)], url, tmp_path / "out").examples
    assert (found.content, found.request["max_tokens"]) == ("Nile", 5)
    assert received[1][0]["max_tokens"] > 1000


def test_requests_that_are_always_refused_do_not_stop_a_second_run(tmp_path):
    with scripted_server(lambda text: 400 if text.isdigit() else sized(text)) as (url, _):
        run(["a"], url, tmp_path / "out")
        result = run(["a", *map(str, range(20))], url, tmp_path / "out")
    assert "refused: 20." in result.notes[-1]


def test_an_outage_stops_the_run_and_the_next_asks_only_what_is_missing(tmp_path):
    texts = ["a", *map(str, range(30))]
    with (
        scripted_server(lambda text: 529 if text.isdigit() else sized(text)) as (url, _),
        pytest.raises(ServerError, match=r"failed on 30 requests.*529"),
    ):
        run(texts, url, tmp_path / "out")
    with scripted_server(sized) as (url, received):
        assert len(run(texts, url, tmp_path / "out").examples) == 32
    assert len(received) == 30
