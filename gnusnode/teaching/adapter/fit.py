"""The training loop: it keeps to a deadline, shows its progress, and saves its work as it goes."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from gnusnode.inference.drafters.heads.file_format import Tensors
from gnusnode.inference.model.progress import Progress
from gnusnode.teaching.adapter.schedule import Schedule, rate_at
from gnusnode.teaching.adapter.trainer import Trainer
from gnusnode.teaching.workspace import WEIGHTS, Checkpoints

_REPORTS = 10  # lines of progress in a whole training


@dataclass
class Fitter:
    """One training, which goes on from its checkpoint if there is one."""

    trainer: Trainer
    schedule: Schedule
    checkpoints: Checkpoints
    progress: Progress
    say: Callable[[str], None]
    clock: Callable[[], float] = time.monotonic
    step: int = 0  # the next one

    def run(self, deadline: float) -> int:
        """The number of steps that the adapter has had."""
        if saved := self.checkpoints.load(WEIGHTS):
            self.trainer.restore(saved)
            self.step, planned = int(saved["step"]), len(self.schedule.batches)
            self.say(f"Going on from an earlier run, at step {self.step} of {planned}.")
        self.checkpoints.train(WEIGHTS, self._steps(deadline), self._state)
        return self.step

    def _steps(self, deadline: float) -> Iterator[float]:
        first, last, reported = self.step, len(self.schedule.batches), 0
        began = now = self.clock()
        while self.step < last and now < deadline:
            self.progress("Training", self.step, last)
            self.trainer.step(self.schedule.batches[self.step], rate_at(self.step, last))
            self.step = step = self.step + 1
            now = self.clock()
            pace = (now - began) / (step - first)
            last = self.schedule.last_step(step, deadline - now, pace)
            if step < last and _REPORTS * step // last > reported:
                reported = _REPORTS * step // last
                self.say(f"Trained {step / last:.0%}; {_duration((last - step) * pace)} to go.")
            yield now - began

    def _state(self) -> Tensors:
        return {**self.trainer.state(), "step": np.array(self.step)}


def _duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} minutes"
