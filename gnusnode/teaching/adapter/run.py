"""One run of `gnusnode teach`: score what serves the job now, train, and score the result."""

import gc
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import trio

from gnusnode import __version__
from gnusnode.base.constants import MB
from gnusnode.base.errors import GnusError
from gnusnode.inference.api.openai.to_jobs import RequestDefaults
from gnusnode.inference.model.llama.gguf_reader import read_header
from gnusnode.inference.model.llama.threads import default_threads
from gnusnode.inference.model.lora import LoraWeights
from gnusnode.inference.model.progress import Progress
from gnusnode.inference.model.settings import ModelSettings
from gnusnode.teaching.adapter.base_model import check_teachable, load_base_model
from gnusnode.teaching.adapter.fit import Fitter
from gnusnode.teaching.adapter.head import read_answers, train_head
from gnusnode.teaching.adapter.layers import Arithmetic
from gnusnode.teaching.adapter.schedule import Schedule
from gnusnode.teaching.adapter.trainer import Trainer, adapter_bytes
from gnusnode.teaching.dataset import Dataset, family_of, make_dataset
from gnusnode.teaching.examples.asking import LocalAsker
from gnusnode.teaching.examples.evaluation import Evaluation
from gnusnode.teaching.examples.example import Example
from gnusnode.teaching.scoring import asking_for, calibration_of, is_better, score
from gnusnode.teaching.specialists.card import (
    Card,
    read_specialist,
    recurring_runs,
    write_specialist,
)
from gnusnode.teaching.workspace import Workspace, greedy_defaults

SCORING = 0.08  # of the time, at most, for scoring what serves now. As much is kept for the result.
HEAD_BYTES = 8 * MB  # more than a head adds to a specialist's file
HEAD_S = 240  # at most
INSTALLING_S = 10  # kept at the end, for the last checkpoint too


@dataclass(frozen=True)
class Served:
    """A node's model, and one tenant's specialists."""

    settings: ModelSettings  # the node's, but naming files that this process can read
    fingerprint: str
    specialists: Mapping[str, Path]  # by name
    free_bytes: int  # of `specialists.budget_mb`, once the one that is being taught has gone

    @property
    def model_path(self) -> Path:
        return Path(self.settings.name)

    @property
    def defaults(self) -> RequestDefaults:
        return greedy_defaults(self.settings)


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
    space: Workspace
    served: Served
    deadline: float  # by `time.monotonic`
    progress: Progress
    say: Callable[[str], None]

    def run(self, training: Sequence[Example], held_back: Sequence[Example]) -> Candidate:
        """The model is loaded three times: in an engine, in torch, and in an engine again."""
        self._check()
        training, held_back = ([*map(asking_for, side)] for side in (training, held_back))
        dataset, before, scoring_s = trio.run(self._prepare, training, held_back)
        schedule = Schedule.of(dataset.sequences)
        weights, steps = self._train(schedule, self.deadline - scoring_s - INSTALLING_S)
        gc.collect()  # The network has cycles, and the engine needs its memory.
        drafts = recurring_runs([sequence.answer for sequence in dataset.sequences])
        card = Card(
            self.name, 1, self.served.fingerprint, dataset.families, dataset.omitted, drafts=drafts
        )
        write_specialist(path := self.space.scratch / "candidate.gguf", card, weights)
        scored, after, head = trio.run(self._test, path, dataset, held_back, before)
        report = {
            "examples": len(dataset.sequences),
            "steps": steps,
            "held_back": after.right.total,
            "right_before": before.right.right,
            "right": after.right.right,
        }
        card = replace(card, calibration=calibration_of(scored), report=report, head=head)
        return Candidate(card, weights, before, after, steps, len(schedule.batches))

    def _check(self) -> None:
        header, room = read_header(self.served.model_path), self.served.free_bytes
        check_teachable(header)
        if (size := adapter_bytes(header)) > room:
            raise GnusError(
                f"A specialist takes {size / MB:.1f} MB, and specialists.budget_mb leaves "
                f"{room / MB:.1f}. Remove one, or raise the budget."
            )

    async def _prepare(
        self, training: Sequence[Example], held_back: Sequence[Example]
    ) -> tuple[Dataset, Evaluation, float]:
        """The dataset, the score of what serves now, and the seconds that such a test takes."""
        served, began = self.served, time.monotonic()
        self.progress("Loading the model", 0, 1)
        async with self.space.node(served.settings, served.specialists) as answerer:
            loading_s, model = time.monotonic() - began, answerer.engine.model
            dataset = make_dataset(training, held_back, model, served.defaults, self.progress)
            for note in dataset.notes:
                self.say(note)
            self._check_replacement(dataset)
            # A request with no family has to name its specialist, as a client's would.
            known = self.name if self.name in served.specialists else None
            asked = [
                example if family_of(example.job(served.defaults)) else asking_for(example, known)
                for example in held_back
            ]
            ask, began = LocalAsker(answerer, served.defaults), time.monotonic()
            until = began + SCORING * (self.deadline - began)
            before = await score("Testing what serves now", ask, asked, until, 1, self.progress)
        return dataset, before, loading_s + time.monotonic() - began

    def _check_replacement(self, dataset: Dataset) -> None:
        """The held-back examples cannot show what the earlier version knows and these lack."""
        if self.name not in self.served.specialists:
            return
        earlier, _ = read_specialist(self.served.specialists[self.name])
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

    def _train(self, schedule: Schedule, until: float) -> tuple[LoraWeights, int]:
        torch.set_num_threads(self.served.settings.threads or default_threads())
        device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
        release_and_model = f"{__version__} {self.served.fingerprint}".encode()
        checkpoints = self.space.checkpoints(release_and_model + schedule.digest())
        self.progress(f"Loading the model for training on the {device.type.upper()}", 0, 1)
        torch.set_flush_denormal(True)
        try:
            arithmetic = Arithmetic.fastest(device)
            base = load_base_model(self.served.model_path, device, arithmetic.dtype)
            trainer = Trainer(base, arithmetic.int8_gradients)
            fitter = Fitter(trainer, schedule, checkpoints, self.progress, self.say)
            steps = fitter.run(until)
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

    async def _test(
        self, candidate: Path, dataset: Dataset, held_back: Sequence[Example], before: Evaluation
    ) -> tuple[Evaluation, Evaluation, bytes | None]:
        """All that time allowed, to calibrate on; the part that `before` has too; and a head."""
        served, progress, until = self.served, self.progress, self.deadline - INSTALLING_S
        asked, least = [asking_for(each, self.name) for each in held_back], len(before.results)
        size = (await trio.Path(candidate).stat()).st_size
        async with self.space.node(served.settings, {self.name: candidate}) as answerer:
            ask, engine = LocalAsker(answerer, served.defaults), answerer.engine
            scored = await score("Testing the specialist", ask, asked, until, least, progress)
            after = Evaluation(scored.results[:least])
            if size + HEAD_BYTES > served.free_bytes or not is_better(after, before):
                return scored, after, None
            until = min(until, time.monotonic() + HEAD_S)
            samples = await read_answers(engine, candidate, dataset.sequences, until, progress)
        # The engine's memory is free again, for torch.
        return scored, after, train_head(samples, engine.model, self.space.scratch, until, progress)
