"""Training computes what the engine will, on tiny random networks of each architecture."""

import numpy as np
import pytest
import torch

from gnusnode.base.errors import ModelError
from gnusnode.inference.model.llama.gguf_reader import read_header
from gnusnode.inference.model.lora import write_lora
from gnusnode.teaching.adapter import trainer
from gnusnode.teaching.adapter.base_model import check_teachable, load_base_model
from gnusnode.teaching.adapter.trainer import Trainer, adapter_bytes, packs
from gnusnode.teaching.dataset import Choice
from tests.inference.model.checkpoints import converted, edit_json, write_checkpoint
from tests.inference.model.networks import NETWORKS, TEXT, distance, our_logits, write_network
from tests.support.teaching import sequence

CPU = torch.device("cpu")
BATCH = [sequence([1, 5, 6, 7], [8, 9]), sequence([1, 5, 6], [9, 8]), sequence([2], [5, 6, 7])]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return converted(write_checkpoint(tmp_path_factory.mktemp("model") / "tiny"))


@pytest.mark.parametrize("name", NETWORKS)
def test_the_engine_gives_the_logits_that_were_trained(tmp_path, name):
    write_network(tmp_path / "tiny", name)
    edit_json(tmp_path / "tiny/config.json", final_logit_softcapping=None)
    base = load_base_model(path := converted(tmp_path / "tiny", "f16"), CPU)
    learner = Trainer(base)
    learner.step(BATCH, rate=0.05)
    [pack] = packs([sequence(TEXT, [0])], 100)
    trained = (learner.hidden_states(pack) @ base.output.T).numpy(force=True)
    write_lora(adapter := tmp_path / "lora.gguf", learner.adapter(), {})
    assert distance(our_logits(path, adapter), trained) < 0.01
    assert distance(our_logits(path), trained) > 0.05
    assert adapter_bytes(read_header(path)) == pytest.approx(adapter.stat().st_size, rel=0.05)


def test_a_model_that_training_would_compute_differently_is_refused(tmp_path):
    write_network(tmp_path / "tiny", "gemma3")
    with pytest.raises(ModelError, match="final_logit_softcapping"):
        check_teachable(read_header(converted(tmp_path / "tiny")))


def test_sequences_in_one_pass_share_their_opening_and_do_not_see_each_other(tiny):
    [pack] = packs(BATCH, 100)
    assert len(pack.tokens) == sum(len(each.inputs) for each in BATCH) - 3
    learner = Trainer(load_base_model(tiny, CPU))
    alone = sum(learner.step([each], rate=0) for each in BATCH) / len(BATCH)
    assert learner.step(BATCH, rate=0) == pytest.approx(alone)


def test_a_pass_that_is_too_long_to_keep_its_activations_learns_the_same(tiny, monkeypatch):
    def losses():
        learner = Trainer(load_base_model(tiny, CPU))
        return [learner.step(BATCH, rate=0.02) for _ in range(3)]

    kept = losses()
    monkeypatch.setattr(trainer, "MAX_ROWS", 2)
    assert losses() == pytest.approx(kept, rel=0.01)
    assert kept[-1] < 0.9 * kept[0]


def test_coarser_arithmetic_learns_as_float32_does_even_from_small_steps(tiny):
    def gains(dtype, int8_gradients):
        learner = Trainer(load_base_model(tiny, CPU, dtype), int8_gradients)
        losses = np.array([learner.step(BATCH, rate=0.002) for _ in range(6)])
        return losses[0] - losses[2:]

    assert gains(torch.bfloat16, True) == pytest.approx(gains(torch.float32, False), rel=0.1)


@pytest.mark.parametrize("allowed", [[3, 7, 2999], range(3000)])
def test_the_loss_is_the_cross_entropy_among_the_allowed_tokens(allowed):
    torch.manual_seed(0)
    hidden, output = torch.randn(1, 32), torch.randn(3000, 32)
    mask = np.packbits(np.isin(np.arange(3000), allowed)).tobytes()
    logits = (hidden @ output.T)[0]
    expected = logits[list(allowed)].logsumexp(0) - logits[7]
    found = trainer.choice_loss(hidden, [Choice(0, 7, mask)], output)
    assert float(found) == pytest.approx(float(expected), abs=0.01)
