import json
import subprocess
import sys

import pytest

from gnusnode.cli.bench.arms import arm_names
from gnusnode.cli.bench.plan import BenchPlan
from gnusnode.cli.bench.results import read_runs
from gnusnode.cli.bench.temp_nodes import KEPT_SNAPSHOTS, TempNodes, kept_snapshot
from gnusnode.cli.bench.workload import BenchError, choose_cases
from gnusnode.inference.model.progress import unreported
from gnusnode.teaching.examples.example import by_family

COMMANDS = by_family(choose_cases()[1])["toolcall"]


def test_real_nodes_are_warmed_measured_and_compared(tmp_path, model_file):
    for name, cases in ("warm", COMMANDS[:8]), ("test", COMMANDS[8:10]):
        lines = [json.dumps(case.line()) for case in cases]
        (tmp_path / f"{name}.jsonl").write_text("\n".join(lines))
    command = [sys.executable, "-m", "gnusnode", "bench", "test.jsonl", "--warm", "warm.jsonl"]
    command += ["--model", model_file, "--set", "model.threads=1", "--snapshot", "snapshot"]
    command += ["--arms", "plain,warm", "--runs", "1", "--json", "runs.jsonl"]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True)

    plain, warm = read_runs([tmp_path / "runs.jsonl"])
    assert [s.answer for s in plain.samples] == [s.answer for s in warm.samples]
    assert all(s.gnus["passes"] >= s.tokens > 0 and s.right is not None for s in plain.samples)
    assert any("vtg_lookup" in s.gnus["by_drafter"] for s in warm.samples)
    assert [s.gnus["plain_ms"] for s in plain.samples] == [s.gnus["plain_ms"] for s in warm.samples]
    assert "2/2" in printed
    # The snapshot is reused: were a node started, this setting would stop it.
    TempNodes(str(model_file), ["no.such=1"], tmp_path / "snapshot").warm(COMMANDS[:8], unreported)


def test_a_snapshot_with_no_head_is_refused_if_one_was_asked_for(tmp_path):
    with pytest.raises(BenchError, match="has no head"):
        TempNodes("unused", [], tmp_path).warm([], unreported, train_minutes=1)


def test_a_node_that_does_not_start_is_explained(tmp_path, model_file):
    with pytest.raises(BenchError, match=r"(?s)did not start.*model\.colour"):
        TempNodes(str(model_file), ["model.colour=red"], tmp_path).warm(COMMANDS[:1], unreported)


@pytest.mark.parametrize(("warm", "cause"), [(COMMANDS, "merely copy"), ([], "--warm")])
def test_a_warm_arm_needs_prompts_other_than_those_measured(tmp_path, model_file, warm, cause):
    plan = BenchPlan(COMMANDS[:1], warm, ["warm"], str(model_file), snapshot=tmp_path)
    with pytest.raises(BenchError, match=cause):
        list(plan.execute([], unreported))


def test_the_cache_keeps_a_few_snapshots_whatever_the_threads(tmp_path, monkeypatch):
    monkeypatch.setenv("GNUSNODE_CACHE", str(tmp_path))
    (model := tmp_path / "model.gguf").write_bytes(b"GGUF")
    snapshots = {kept_snapshot(model, [], [case]) for case in COMMANDS[:6]}
    assert sum(snapshot.exists() for snapshot in snapshots) == KEPT_SNAPSHOTS
    assert kept_snapshot(model, ["model.threads=3"], COMMANDS[5:6]) in snapshots


def test_arms_are_run_once_each_and_a_wrong_one_is_refused():
    assert arm_names("warm, plain,warm") == ["plain", "warm"]
    assert arm_names("split,plain")[:3] == ["uncached", "stock", "plain"]
    with pytest.raises(BenchError, match="hot"):
        arm_names("plain,hot")
