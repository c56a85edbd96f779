import math
import time

import trio

from gnusnode.inference.model.progress import unreported
from gnusnode.teaching.adapter import head
from gnusnode.teaching.dataset import Choice, TrainingSequence
from tests.inference.model.kernels.tiny import write_adapter
from tests.support.daemons import gnusnode
from tests.support.engines import running_engine
from tests.support.specialists import random_specialist
from tests.support.trained_heads import code, trained_heads


def sequence_of(recorded):
    tokens = tuple(recorded.tokens.tolist())
    choices = tuple(Choice(at - 1, tokens[at], None) for at in recorded.free.tolist())
    return TrainingSequence(tokens[: recorded.start], tokens[recorded.start :], choices)


def test_a_specialists_head_drafts_for_it_alone(model, start_daemon, tmp_path, monkeypatch):
    sequences = [sequence_of(sample.recorded) for sample in trained_heads(model).samples[:8]]
    adapter = write_adapter(tmp_path / "lora.gguf", model.path, rank=4, gain=0.1, only="ffn_down")

    async def read(seconds):
        async with running_engine(model) as engine:
            deadline = time.monotonic() + seconds
            return await head.read_answers(engine, adapter, sequences, deadline, unreported)

    assert not trio.run(read, 1e6)  # too few examples
    assert head.train_head([], model, tmp_path, math.inf, unreported) is None
    monkeypatch.setattr(head, "MIN_CHOICES", 200)
    assert not trio.run(read, 0)  # no time
    data = head.train_head(trio.run(read, 1e6), model, tmp_path, math.inf, unreported)

    node = start_daemon()
    for name, file in ("taught", data), ("broken", data[:-1]):
        path = random_specialist(tmp_path, model, name, gain=0.1, head=file)
        gnusnode("specialist", "import", path, "--home", node.home, check=True)

    def accepted(specialist):
        gnus = {"drafters": ["frozen_micro_mtp"], "specialist": specialist, "verify": []}
        return node.chat(code("joins")["messages"], gnus=gnus)["gnus"]["accepted"]

    assert accepted("taught") > 0
    assert accepted(False) == accepted("broken") == 0
    gnusnode("specialist", "remove", "taught", "--home", node.home, check=True)
    assert "frozen_micro_mtp" not in node.status()["profile"]["drafter_backends"]
