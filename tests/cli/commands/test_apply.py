"""`gnusnode apply` and `eval --specialist` on tables, with a real node and a real model."""

import csv
import json
import sqlite3
import subprocess
import sys

import openpyxl
import pytest

from gnusnode.teaching.examples.files import read_files
from gnusnode.teaching.specialists.job import TaughtJob
from tests.support.daemons import Daemon, eventually, gnusnode
from tests.support.specialists import random_specialist

TAUGHT = "text,topic,urgent\nIt is late,delivery,ja\nWhere is it,delivery,nein\nPay me,=refund,ja\n"
TAUGHT += "Money back,=refund,nein\n"
TEXTS = ["=1+1 is late", "I want a refund", "Где посылка?"]


def install(home, folder, model, version=1):
    (path := folder / "taught.csv").write_text(TAUGHT)
    table = read_files([path]).job
    job = TaughtJob(table.system, table.schema)
    made = random_specialist(folder, model, "tickets", version, gain=0.1, job=job)
    gnusnode("specialist", "import", made, "--home", home, check=True)


@pytest.fixture(scope="module")
def node(new_home, model, tmp_path_factory):
    settings = {"tenants.default.keep_below_confidence": 1, "model.context": 1024}
    with Daemon(new_home(), settings) as running:
        install(running.home, tmp_path_factory.mktemp("tickets"), model)
        yield running


def written(path, texts):
    path.write_text("Id;Text;Topic\n" + "".join(f"{n:03};{t};old\n" for n, t in enumerate(texts)))
    return path


def rows_of(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file, delimiter=";"))


def test_rows_get_the_specialists_answers_in_order_and_are_not_kept(node, tmp_path):
    path = written(tmp_path / "new.csv", [*TEXTS, "", "very " * 3000])
    before = path.read_bytes()
    done = gnusnode("apply", "tickets", path, "--home", node.home)
    assert done.returncode == 1 and "new.csv, line 6" in done.stderr, done.stderr
    assert "Filled cells of `Topic`" in done.stderr
    rows = rows_of(tmp_path / "new.answered.csv")
    assert [*rows[0]] == ["Id", "Text", "Topic", "urgent", "confidence"]
    assert [row["Id"] for row in rows] == ["000", "001", "002", "003", "004"]
    assert rows[0]["Text"] == "'=1+1 is late"
    for row, text in zip(rows, TEXTS, strict=False):
        body = node.chat(text, model="tickets", max_tokens=99, gnus={"learn": False})
        answer = json.loads(body["choices"][0]["message"]["content"])
        assert row["Topic"] == answer["topic"].replace("=", "'=")
        assert row["urgent"] == ["nein", "ja"][answer["urgent"]]
        assert float(row["confidence"]) == pytest.approx(body["gnus"]["confidence"], abs=0.01)
    assert [row["Topic"] + row["confidence"] for row in rows[3:]] == ["", ""]
    assert path.read_bytes() == before
    gnusnode("feedback", "export", tmp_path / "kept.jsonl", "--home", node.home)
    assert not (tmp_path / "kept.jsonl").exists() or not (tmp_path / "kept.jsonl").read_text()

    refused = gnusnode("apply", "tickets", path, "--out", path, "--home", node.home)
    assert "is the input" in refused.stderr and path.read_bytes() == before
    (other := tmp_path / "other.csv").write_text("Note;confidence\nmine;high\n")
    refused = gnusnode("apply", "tickets", path, "--out", other, "--home", node.home)
    assert "other.csv exists" in refused.stderr and "mine" in other.read_text()


def test_a_killed_run_goes_on_but_not_for_changed_rows_or_another_version(node, model, tmp_path):
    texts = [f"Parcel {number} is late" for number in range(30)]
    path, out = written(tmp_path / "new.csv", texts), tmp_path / "out.csv"
    command = ["apply", "tickets", path, "--out", out, "--home", node.home]
    log = tmp_path / ".out.csv.journal-wal"
    with subprocess.Popen([sys.executable, "-m", "gnusnode", *command]) as process:
        eventually(lambda: log.exists() and log.stat().st_size > 20_000)
        process.kill()
    assert not out.exists()

    too_long = "very " * 3000  # which fails, so that the journal stays
    written(path, ["Pay me", *texts[::-1], too_long])
    assert "Going on" in gnusnode(*command).stderr
    assert [row["Text"] for row in rows_of(out)[:-1]] == ["Pay me", *texts[::-1]]
    assert all(row["confidence"] for row in rows_of(out)[:-1])
    with sqlite3.connect(tmp_path / ".out.csv.journal") as journal:
        assert journal.execute("SELECT count(*) FROM results").fetchone() == (32,)
    journal.close()

    install(node.home, tmp_path, model, version=2)
    written(path, texts[:2])
    done = gnusnode(*command, check=True)
    assert "Going on" not in done.stderr and "2 rows answered by tickets v2" in done.stdout
    assert not list(tmp_path.glob(".out*"))


def test_a_workbook_is_answered_with_no_daemon_and_holds_no_formula(new_home, model, tmp_path):
    (home := new_home()).joinpath("config.toml").write_text(
        '[model]\nname = "smollm2-135m"\nthreads = 1\ncontext = 2048\n'
    )
    install(home, tmp_path, model)
    book = openpyxl.Workbook()
    for row in ["text", "zip"], [TEXTS[0], 1067]:
        book.active.append(row)
    book.active["A2"].data_type, book.active["B2"].number_format = "s", "00000"
    book.active.title, book.active["B3"] = "Post", "=B2+1"
    book.save(tmp_path / "new.xlsx")
    done = gnusnode("apply", "tickets", tmp_path / "new.xlsx", "--home", home, check=True)
    assert "formulas with no saved value, as in B3" in done.stderr
    sheet = openpyxl.load_workbook(tmp_path / "new.answered.xlsx")["Post"]
    text, code, topic, _, confidence = sheet[2]
    assert (text.value, text.data_type, topic.data_type) == (TEXTS[0], "s", "s")
    assert (code.value, code.number_format) == (1067, "00000")
    assert topic.value in ("delivery", "=refund") and 0 < confidence.value <= 1


def test_eval_reads_a_table_by_the_specialists_job_and_holds_it_to_a_share(node, tmp_path):
    (path := tmp_path / "test.csv").write_text("Urgent,Topic,Text\nyes,unheard of,Hi\n,,Nice day\n")
    flags = ["--specialist", "tickets", "--home", node.home, "--json", "--min-right"]
    done = gnusnode("eval", path, *flags, 0.5)
    report = json.loads(done.stdout)
    assert (report["right"], report["total"], report["none_fits"]["total"]) == (0, 1, 2)
    assert done.returncode == 1 and "under --min-right 0.5" in done.stderr
    assert gnusnode("eval", path, *flags, 0).returncode == 0
    guessed = gnusnode("eval", path, "--output", "topic", "--limit", 1, "--home", node.home)
    assert "add --specialist tickets" in guessed.stderr
