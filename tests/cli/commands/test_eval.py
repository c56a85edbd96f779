"""`gnusnode eval`, on a real node and a real model."""

import json
import subprocess
import sys
import threading

import pytest

from tests.support.daemons import gnusnode
from tests.support.examples import chat, json_format, saying, scripted_server, write_lines


@pytest.fixture
def examples(tmp_path):
    """The schema leaves the model one answer, which is right for two lines of three."""
    request = chat("Which?", response_format=json_format(kind={"const": "pub"}), max_tokens=40)
    request["response_format"]["json_schema"]["schema"]["additionalProperties"] = False
    lines = [{"request": request, "answer": {"kind": kind}} for kind in ("pub", "Pub", "inn")]
    return write_lines(tmp_path / "venues.jsonl", [*lines, request])


def test_the_running_node_is_judged_and_learns_nothing(daemon, examples):
    before = daemon.status()["vtg"]["answers"]
    done = gnusnode("eval", examples, "--home", daemon.home, "--bare", "--json", check=True)
    report = json.loads(done.stdout)
    assert (report["right"], report["total"], report["skipped"]) == (2, 3, 1)
    assert report["families"]["venues"]["fields"]["kind"]["right"] == 2
    assert daemon.status()["vtg"]["answers"] == before


def test_a_model_is_loaded_without_touching_the_home(tmp_path, model_file, examples):
    flags = ["--model", model_file, "--set", "model.threads=1", "--home", tmp_path / "home"]
    done = gnusnode("eval", examples, *flags, "--limit", 2, check=True)
    assert "venues: 100% wholly right (2 of 2; 95% interval 34% to 100%)" in done.stdout
    assert not (tmp_path / "home").exists()


def test_another_servers_text_cannot_drive_the_terminal(examples):
    with scripted_server(lambda _: saying({"kind": "inn", "\x1b[2J": 1})) as (url, received):
        done = gnusnode("eval", examples, "--against", url, "--model", "small", check=True)
    assert "0% wholly right" in done.stdout
    assert "\\x1b[2J" in done.stdout
    assert {body["model"] for body, _ in received} == {"small"}


def test_with_no_node_the_other_ways_are_named(tmp_path, examples):
    done = gnusnode("eval", examples, "--home", tmp_path)
    assert done.returncode == 1
    assert "No node at" in done.stderr
    assert "--model NAME" in done.stderr


def test_an_outage_is_reported_apart_and_fails_the_command(tmp_path):
    lines = [{"request": chat(text), "answer": text} for text in ("up", "down")]
    path = write_lines(tmp_path / "words.jsonl", lines)
    with scripted_server(lambda text: 529 if text == "down" else saying(text)) as (url, _):
        done = gnusnode("eval", path, "--against", url, "--json")
    report = json.loads(done.stdout)
    assert (report["right"], report["total"], report["unanswered"]) == (1, 1, 1)
    assert [answer["right"] for answer in report["answers"]] == [True, None]
    assert done.returncode == 1
    assert "failed on 1 of 2 requests" in done.stderr


def test_another_server_gets_no_key_but_its_own(examples, monkeypatch):
    for name in "GNUS", "TEACHER", "OPENAI":
        monkeypatch.setenv(f"{name}_API_KEY", "secret")
    monkeypatch.setenv("RIVAL_API_KEY", "theirs")
    with scripted_server(saying) as (url, received):
        gnusnode("eval", examples, "--against", url, check=True)
    assert {headers["Authorization"] for _, headers in received} == {"Bearer theirs"}


def test_sigterm_stops_it_quietly_in_the_middle_of_a_request(examples):
    ended = threading.Event()

    def respond(_):
        process.terminate()
        ended.wait(60)

    with scripted_server(respond) as (url, _):
        command = [sys.executable, "-m", "gnusnode", "eval", examples, "--against", url]
        process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        _, errors = process.communicate()
        ended.set()
    assert (process.returncode, errors.splitlines()[-1]) == (130, "Asking big")


def test_answers_are_greedy_unless_the_example_says_otherwise(tmp_path):
    lines = [{"request": each, "answer": "a"} for each in (chat("a"), chat("b", temperature=0.7))]
    with scripted_server(saying) as (url, received):
        gnusnode("eval", write_lines(tmp_path / "words.jsonl", lines), "--against", url, check=True)
    assert [body["temperature"] for body, _ in received] == [0, 0.7]
