import itertools
from collections import Counter

import numpy as np
import pytest
import torch

from gnusnode.inference.model.progress import unreported
from gnusnode.teaching.adapter.base_model import load_base_model
from gnusnode.teaching.adapter.fit import Fitter
from gnusnode.teaching.adapter.schedule import RATE, Schedule, rate_at
from gnusnode.teaching.adapter.trainer import Trainer
from gnusnode.teaching.workspace import Checkpoints
from tests.inference.model.checkpoints import converted, write_checkpoint
from tests.support.teaching import sequence


def sequences(count, length=4):
    return [sequence([1, 3 + n, *[9] * (length - 2)], [8, 7]) for n in range(count)]


@pytest.fixture
def fitter(tmp_path):
    """Makes fitters of 12 steps, each of which takes 20 s on its clock."""
    path = converted(write_checkpoint(tmp_path / "tiny"))

    def make(folder="checkpoints", progress=unreported, say=print):
        trainer = Trainer(load_base_model(path, torch.device("cpu")))
        checkpoints, clock = Checkpoints(tmp_path / folder, "run"), itertools.count(0, 20).__next__
        return Fitter(
            trainer, Schedule([[each] for each in sequences(12)]), checkpoints, progress, say, clock
        )

    return make


def test_a_longer_training_has_a_lower_peak_rate():
    short, long = (max(rate_at(step, last) for step in range(last)) for last in (150, 600))
    assert long == pytest.approx(short / 2, rel=0.05)


def test_an_interrupted_training_ends_with_the_weights_of_an_unbroken_one(fitter):
    def interrupt(stage, step, last):
        if step == 7:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fitter(progress=interrupt).run(1e6)
    said = []
    resumed, unbroken = fitter(say=said.append), fitter("other")
    assert resumed.run(1e6) == unbroken.run(1e6) == 12
    assert "at step 6 of 12" in said[0]
    weights = resumed.trainer.state()
    assert all(np.array_equal(weights[k], w) for k, w in unbroken.trainer.state().items())


def test_a_deadline_shortens_the_training_and_its_rate_still_falls(fitter, monkeypatch):
    said, rates = [], []
    short = fitter(say=said.append)
    monkeypatch.setattr(short.trainer, "step", lambda batch, rate: rates.append(rate))
    assert short.run(deadline=170) == 8
    assert rates[-1] == pytest.approx(RATE / 8)
    assert "Trained 50%; 80 s to go." in said


@pytest.mark.parametrize(
    ("count", "length", "epochs"), [(20, 30, 10), (400, 30, 4), (500, 50, 3), (4000, 50, 2)]
)
def test_more_work_gets_fewer_epochs(count, length, epochs):
    batches = Schedule.of(sequences(count, length)).batches
    assert Counter(each.prompt for batch in batches for each in batch) == {
        each.prompt: epochs for each in sequences(count, length)
    }
