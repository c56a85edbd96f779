"""One run of `gnusnode teach`: score what serves the job now, train, and score the result."""

import gc
import hashlib
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from gnusnode import __version__
from gnusnode.constants import MB
from gnusnode.drafters.heads.store import write_file
from gnusnode.errors import GnusError
from gnusnode.examples.evaluation import Evaluation
from gnusnode.examples.example import Example
from gnusnode.home import Home
from gnusnode.model.llama.gguf_reader import read_header
from gnusnode.model.llama.threads import default_threads
from gnusnode.model.loading import load_model
from gnusnode.model.lora import LoraWeights
from gnusnode.model.progress import Progress
from gnusnode.specialists.card import Card, read_specialist, write_specialist
from gnusnode.specialists.drafts import recurring_runs
from gnusnode.train.checkpoints import Checkpoints
from gnusnode.train.scratch import scratch_config, scratch_home
from gnusnode.train.specialist.base_model import check_teachable, load_base_model
from gnusnode.train.specialist.dataset import Dataset, family_of, make_dataset
from gnusnode.train.specialist.fit import Fitter
from gnusnode.train.specialist.head import train_head
from gnusnode.train.specialist.schedule import Schedule
from gnusnode.train.specialist.scoring import Scorer, asking_for, calibration_of, is_better
from gnusnode.train.specialist.served import Served
from gnusnode.train.specialist.trainer import Trainer, adapter_bytes
from gnusnode.train.specialist.workspace import Workspace

SCORING = 0.08  # of the time, at most, for scoring what serves now. As much is kept for the result.
HEAD_BYTES = 8 * MB  # more than a head adds to a specialist's file
INSTALLING_S = 10  # kept at the end, for the last checkpoint too


@dataclass(frozen=True)
class Candidate:
    """A specialist that has been trained and tested, and is not installed yet."""

    card: Card
    weights: LoraWeights
    before: Evaluation
    after: Evaluation
    steps: int
    planned_steps: int


@dataclass(frozen=True)
class Teaching:
    """One run, for the model and the specialists that a node serves."""

    name: str
    home: Home
    space: Workspace
    served: Served
    deadline: float  # by `time.monotonic`
    progress: Progress
    say: Callable[[str], None]

    def run(self, training: Sequence[Example], held_back: Sequence[Example]) -> Candidate:
        self._check()
        home = scratch_home(self.home, self.space.scratch / "home")
        scorer = Scorer(home, scratch_config(self.served.settings), self.progress)
        training, held_back = ([*map(asking_for, side)] for side in (training, held_back))
        dataset = self._dataset(training, held_back, scorer)
        self._check_replacement(dataset)
        began = time.monotonic()
        before = self._score_before(held_back, scorer)
        schedule = Schedule.of(dataset.sequences)
        weights, steps = self._train(schedule, scoring_s=time.monotonic() - began)
        gc.collect()  # The network has cycles, and the engine needs its memory.
        card = self._card(dataset)
        scored = self._score_after(held_back, len(before.results), scorer, card, weights)
        after = Evaluation(scored.results[: len(before.results)])
        report = {
            "examples": len(dataset.sequences),
            "steps": steps,
            "held_back": after.right.total,
            "right_before": before.right.right,
            "right": after.right.right,
        }
        card = replace(card, calibration=calibration_of(scored), report=report)
        if is_better(after, before) and self._has_room_for_head():
            until = self.deadline - INSTALLING_S
            head = train_head(
                self._candidate, dataset.sequences, home, scorer.config, until, self.progress
            )
            card = replace(card, head=head)
        return Candidate(card, weights, before, after, steps, len(schedule.batches))

    @property
    def _candidate(self) -> Path:
        return self.space.scratch / "candidate.gguf"

    def _has_room_for_head(self) -> bool:
        room = self.served.free_bytes + len(self.served.specialists.get(self.name, b""))
        return self._candidate.stat().st_size + HEAD_BYTES <= room

    def _check(self) -> None:
        served, header = self.served, read_header(self.served.model_path)
        check_teachable(header)
        room = served.free_bytes + len(served.specialists.get(self.name, b""))
        if (size := adapter_bytes(header)) > room:
            raise GnusError(
                f"A specialist takes {size / MB:.1f} MB, and specialists.budget_mb leaves "
                f"{room / MB:.1f}. Remove one, or raise the budget."
            )

    def _check_replacement(self, dataset: Dataset) -> None:
        """The held-back examples cannot show what the earlier version knows and these lack."""
        if self.name not in self.served.specialists:
            return
        write_file(path := self.space.scratch / "served.gguf", self.served.specialists[self.name])
        earlier, _ = read_specialist(path)
        assert earlier  # The node serves only files with a card.
        if (had := earlier.report.get("examples", 0)) > 2 * len(dataset.sequences):
            raise GnusError(
                f"{self.name} was trained on {had} examples, and would now learn only these "
                f"{len(dataset.sequences)}. Give the earlier files too. Or, to start afresh, run "
                f"`gnusnode specialist remove {self.name}` first."
            )
        if set(earlier.families) - set(dataset.families):
            self.say(
                f"Warning: {self.name} now serves requests whose system prompt, schema or tools "
                "none of these examples has. The new version will not serve them."
            )

    def _dataset(
        self, training: Sequence[Example], held_back: Sequence[Example], scorer: Scorer
    ) -> Dataset:
        model = load_model(self.served.settings, record=scorer.home.path / "kernels.json")
        with closing(model.runtime):
            dataset = make_dataset(training, held_back, model, scorer.defaults, self.progress)
        for note in dataset.notes:
            self.say(note)
        return dataset

    def _score_before(self, held_back: Sequence[Example], scorer: Scorer) -> Evaluation:
        """A request with no family has to name its specialist, as a client's would."""
        known = self.name if self.name in self.served.specialists else None
        asked = [
            example if family_of(example.job(scorer.defaults)) else asking_for(example, known)
            for example in held_back
        ]
        until = time.monotonic() + SCORING * (self.deadline - time.monotonic())
        return scorer.score("Testing what serves now", asked, self.served.specialists, until)

    def _train(self, schedule: Schedule, scoring_s: float) -> tuple[LoraWeights, int]:
        torch.set_num_threads(self.served.settings.threads or default_threads())
        device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
        run = hashlib.sha256(
            f"{__version__} {self.served.fingerprint}".encode() + schedule.digest()
        )
        checkpoints = Checkpoints(self.space.checkpoints, run.hexdigest()[:16])
        self.progress(f"Loading the model for training on the {device.type.upper()}", 0, 1)
        torch.set_flush_denormal(True)
        try:
            trainer = Trainer(load_base_model(self.served.model_path, device))
            fitter = Fitter(trainer, schedule, checkpoints, self.progress, self.say)
            steps = fitter.run(self.deadline - scoring_s - INSTALLING_S)
        except torch.OutOfMemoryError:
            raise GnusError(
                "The GPU has too little free memory. To train on the CPU, set "
                "CUDA_VISIBLE_DEVICES to nothing."
            ) from None
        finally:
            torch.set_flush_denormal(False)  # The engine's threads would inherit it.
        if not steps:
            raise GnusError("The time ran out before training began. Give it more --minutes.")
        return trainer.adapter(), steps

    def _card(self, dataset: Dataset) -> Card:
        drafts = recurring_runs([sequence.answer for sequence in dataset.sequences])
        return Card(
            self.name, 1, self.served.fingerprint, dataset.families, dataset.omitted, drafts=drafts
        )

    def _score_after(
        self,
        held_back: Sequence[Example],
        least: int,
        scorer: Scorer,
        card: Card,
        weights: LoraWeights,
    ) -> Evaluation:
        """The `least` that it is compared on, and as many more as time allows, to calibrate on."""
        write_specialist(self._candidate, card, weights)
        asked = [asking_for(example, self.name) for example in held_back]
        files, until = {self.name: self._candidate.read_bytes()}, self.deadline - INSTALLING_S
        return scorer.score("Testing the specialist", asked, files, until, least)
