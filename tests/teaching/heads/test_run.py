"""What `gnusnode train` refuses before the long work begins."""

import codecs
import json
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import pytest

from gnusnode.base.errors import GnusError
from gnusnode.base.home import Home
from gnusnode.inference.model.progress import unreported
from gnusnode.node.config import load_config
from gnusnode.node.node import open_scratch_node
from gnusnode.teaching.heads.run import TrainingRun, train
from gnusnode.teaching.workspace import workspace
from tests.support.daemons import TEST_SETTINGS
from tests.support.trained_heads import code

GOOD = json.dumps(code("adds")).encode()


def run(folder, text=GOOD, settings=None, **changes):
    home, path = Home(folder / "home"), folder / "requests.jsonl"
    path.write_bytes(text)
    given = TEST_SETTINGS | (settings or {})
    config = load_config(home, [f"{key}={value}" for key, value in given.items()])
    training_run = TrainingRun(
        "default", None, ["frozen_micro_mtp"], time.monotonic(), 3600, [path]
    )
    return list(
        train(home, config, replace(training_run, **changes), open_scratch_node, unreported)
    )


REFUSED = {
    "no requests in": {"text": codecs.BOM_UTF8 + b"\r\n"},
    "line 2: ": {"text": GOOD + b"\r\n" + b"".join(b"{%d\r\n" % n for n in range(30))},
    "line 1: longer than": {"text": bytes(5 * 10**6)},
    "role verifier; there are 1 code": {"text": GOOD + b"\n" + GOOD, "role": "verifier"},
    "remembers no answers": {"traffic": []},
    "node's model is not": {"served": "0" * 64},
    "No head would fit": {"settings": {"heads.budget_mb": 0}},
    "needs a model": {"settings": {"model.name": "none"}},
    "No tenant is named": {"tenant": "other"},
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_run_that_cannot_work_is_refused_before_it_touches_the_home(model_file, tmp_path, cause):
    with pytest.raises(GnusError, match=cause):
        run(tmp_path, **REFUSED[cause])
    assert not (tmp_path / "home").exists()


def test_a_second_run_leaves_the_first_alone(model_file, tmp_path):
    folder = tmp_path / "home" / "heads" / "default" / "training"
    (folder / "first").mkdir(parents=True)
    with Home(folder).lock(), pytest.raises(GnusError, match="Another gnusnode"):
        run(tmp_path)
    assert (folder / "first").exists()


def test_a_workspace_keeps_checkpoints_after_a_failure_and_nothing_else(tmp_path):
    folder = tmp_path / "training"
    (folder / "2-where-an-earlier-release-kept-answers").mkdir(parents=True)
    with (
        pytest.raises(KeyboardInterrupt),
        workspace(Home(tmp_path), folder, open_scratch_node) as space,
    ):
        space.checkpoints(b"run").save("weights", {"step": np.array(7)})
        raise KeyboardInterrupt
    assert [path.name for path in folder.iterdir()] == ["checkpoints"]
    with workspace(Home(tmp_path), folder, open_scratch_node) as space:
        assert space.checkpoints(b"run").load("weights")["step"] == 7
    assert not folder.exists()


def test_the_frame_of_a_training_needs_no_torch():
    check = "import sys, gnusnode.teaching.workspace; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
