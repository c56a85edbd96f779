import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from gnusnode.cli.bench.report import print_report, tables
from gnusnode.cli.bench.results import Measurement, Run, read_runs, results_writer
from gnusnode.cli.bench.workload import BenchError


def run(arm, decode_ms, answer="same", tokens=20, **more):
    gnus = {"passes": 5, "priced_ms": decode_ms, "plain_ms": 400}
    samples = (
        Measurement("a", "f", "a", "same", True, 100 + decode_ms, decode_ms, tokens, gnus=gnus),
        Measurement("b", "f", "b", answer, False, 100 + decode_ms, decode_ms, tokens, gnus=gnus),
    )
    return replace(Run(arm, False, 1, (100 + decode_ms) / 500, 1.0, 300.0, samples), **more)


def rows(runs, title):
    (table,) = (table for table in tables(runs) if table.title.startswith(title))
    return [list(row) for row in zip(*(column.cells for column in table.columns), strict=True)]


def test_speed_is_a_ratio_of_medians_and_answers_are_compared_in_every_run():
    runs = [run("plain", ms) for ms in (390, 400, 900)]
    runs += [run("warm", 100), run("warm", 100), run("warm", 110, answer="other")]
    assert rows(runs, "Speed") == [
        ["f", "plain", "50", "", "500", "", "100", "20", "2/2", "1/2"],
        ["", "warm", "200", "4.00x", "200", "2.50x", "100", "20", "1/2", "1/2"],
    ]


def test_a_ratio_is_marked_unless_three_runs_beat_three():
    runs = [run("plain", ms) for ms in (190, 400, 410)] + [run("cold", 200)] * 3
    assert rows(runs, "Speed")[1][3] == "~2.00x"
    assert rows([run("plain", 400), run("cold", 200)], "Speed")[1][3] == "~2.00x"


def test_gain_is_against_cold_and_a_newcomers_is_a_share_of_warms():
    runs = [run("cold", 200), run("warm", 100), run("newcomer", 120)]
    assert rows(runs * 3, "Speculation")[2] == [
        "",
        "newcomer",
        "4.00",
        "3.33x",
        "40%",
        "40%",
        "80%",
    ]


def test_the_split_multiplies_to_the_whole():
    runs = [run("plain", 700), run("rules", 300), run("warm", 100)]
    assert rows(runs * 3, "How much") == [["f", "2.00x", "2.00x", "4.00x"]]


def test_a_rival_that_writes_more_is_also_compared_per_token():
    runs = [run("warm", 100), run("rival", 700, tokens=40, rival=True)]
    assert rows(runs * 3, "Our speed")[0][:5] == ["f", "rival", "warm", "4.00x", "2.00x"]


def test_turns_at_different_families_make_one_whole_run():
    first = run("rival", 400, rival=True)
    second = replace(first, samples=tuple(replace(s, family="g") for s in first.samples))
    together = replace(run("clients", 400, clients=4), samples=first.samples + second.samples)
    assert rows([together, first, second] * 3, "Whole")[1][:6] == [
        "rival",
        "3",
        "1",
        "2.0",
        "40",
        "2.00x",
    ]


def test_a_refused_request_is_named_and_counts_for_no_arm(capsys):
    rival = run("rival", 100, rival=True)
    rival = replace(rival, samples=(rival.samples[0], Measurement("b", "f", "b", refusal="400 No")))
    assert [row[-1] for row in rows([run("plain", 100), rival], "Speed")] == ["1/1", "1/1"]
    print_report([run("plain", 100), rival])
    assert "rival refused b: 400 No" in capsys.readouterr().out


def test_a_journal_gives_back_its_finished_runs(tmp_path):
    finished = run("plain", 100)
    with results_writer(path := tmp_path / "runs.jsonl", {}) as keep:
        for item in *finished.samples, finished, finished.samples[0]:
            keep(item)
    assert read_runs([path]) == [finished]


def test_a_pipe_gets_the_whole_journal(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(pipe.read_text)
        with results_writer(pipe, {}) as keep:
            keep(run("plain", 100))
    assert len(reading.result().splitlines()) == 2


def test_a_journal_replaces_a_journal_and_never_a_file_of_requests(tmp_path):
    with results_writer(path := tmp_path / "file.jsonl", {}) as keep:
        keep(run("plain", 100))
    with results_writer(path, {}):
        assert read_runs([path]) == []
    path.write_text('{"messages": []}')
    with pytest.raises(BenchError, match="will not replace"), results_writer(path, {}):
        pass
    assert path.read_text() == '{"messages": []}'


@pytest.mark.parametrize(("line", "cause"), [('{"format": 2}', "newer"), ('{"a": 1}', "line 1")])
def test_another_file_is_not_taken_for_a_journal(tmp_path, line, cause):
    (path := tmp_path / "other.jsonl").write_text(line)
    with pytest.raises(BenchError, match=cause):
        read_runs([path])
