import json

import pytest
import trio

from gnusnode.errors import first_error
from gnusnode.examples.label import label
from gnusnode.examples.reader import read_examples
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
