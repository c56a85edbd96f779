"""The training loop: it keeps to a deadline, shows its progress, and saves its work as it goes."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gnusnode.model.progress import Progress
from gnusnode.train.checkpoints import CHECKPOINT_S, WEIGHTS, Checkpoints
from gnusnode.train.specialist.schedule import Schedule, rate_at
from gnusnode.train.specialist.trainer import Trainer

_REPORTS = 10  # lines of progress in a whole training


@dataclass(frozen=True)
class Fitter:
    """One training, which goes on from its checkpoint if there is one."""

    trainer: Trainer
    schedule: Schedule
    checkpoints: Checkpoints
    progress: Progress
    say: Callable[[str], None]
    clock: Callable[[], float] = time.monotonic

    def run(self, deadline: float) -> int:
        """The number of steps that the adapter has had."""
        first, last = self._resume(), len(self.schedule.batches)
        began = saved = now = self.clock()
        step, reported = first, 0
        while step < last and now < deadline:
            self.progress("Training", step, last)
            self.trainer.step(self.schedule.batches[step], rate_at(step, last))
            step, now = step + 1, self.clock()
            pace = (now - began) / (step - first)
            last = self.schedule.last_step(step, deadline - now, pace)
            if step < last and _REPORTS * step // last > reported:
                reported = _REPORTS * step // last
                self.say(f"Trained {step / last:.0%}; {_duration((last - step) * pace)} to go.")
            if now - saved > CHECKPOINT_S:
                self._save(step)
                saved = now
        if step > first:
            self._save(step)
        return step

    def _resume(self) -> int:
        """The next step."""
        if not (saved := self.checkpoints.load(WEIGHTS)):
            return 0
        self.trainer.restore(saved)
        step = int(saved["step"])
        self.say(f"Going on from an earlier run, at step {step} of {len(self.schedule.batches)}.")
        return step

    def _save(self, step: int) -> None:
        self.checkpoints.save(WEIGHTS, {**self.trainer.state(), "step": np.array(step)})


def _duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} minutes"
