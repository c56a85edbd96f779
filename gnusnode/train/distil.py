"""From samples to heads: fit each network, score it on answers held back, keep it if it wins."""

import hashlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from gnusnode.drafters.heads import file
from gnusnode.drafters.heads.file import HeadKind, Label, Tensors
from gnusnode.drafters.heads.journal import Sample
from gnusnode.drafters.heads.network import Shape
from gnusnode.drafters.heads.scoring import Score, attempts, score
from gnusnode.drafters.heads.store import Heads, Post
from gnusnode.errors import GnusError
from gnusnode.model.progress import Progress
from gnusnode.policy.roles import ROLE_ROWS
from gnusnode.terms import Role
from gnusnode.train.calibrate import UNCORRECTED, calibrate
from gnusnode.train.checkpoints import Checkpoints
from gnusnode.train.corpus import Corpus, lay_out
from gnusnode.train.fit import Fit
from gnusnode.train.recipes import RANK, RECIPES, SHORTLIST

MIN_CHOICES = 200
HELD_OUT = 0.05  # of the choices
MAX_HELD_OUT = 3000
CHECKPOINT_S = 30


@dataclass(frozen=True)
class Result:
    post: Post
    trained_on: int  # choices
    steps: int
    score: Score
    rival: Score | None
    installed: bool


@dataclass(frozen=True)
class Distillery:
    heads: Heads
    tenant: str
    role: Role | None
    kept: Checkpoints
    progress: Progress
    clock: Callable[[], float] = time.monotonic

    def run(
        self, samples: Sequence[Sample], drafters: Sequence[HeadKind], seconds: float
    ) -> Iterator[Result]:
        """Time that one network leaves unused goes to those after it."""
        deadline = self.clock() + seconds
        training, held_out = split(samples)
        general: Corpus | None = None
        learned: Tensors = {}
        waiting = [drafter for drafter in RECIPES if drafter in drafters]
        while waiting:
            share = RECIPES[waiting[0]].share / sum(RECIPES[each].share for each in waiting)
            drafter = waiting.pop(0)
            if drafter == "micro_diffusion":
                corpus, learned = self._lay_out(_structured(training)), {}
                held_out = _structured(held_out)
            else:
                corpus = general = general or self._lay_out(training)
            label = self._label(drafter, corpus)
            learned = self._fit(label, corpus, learned, share * (deadline - self.clock()))
            yield self._judge(label, corpus, learned, held_out)

    def _lay_out(self, samples: Sequence[Sample]) -> Corpus:
        return lay_out(samples, self.heads.embeddings, RANK, SHORTLIST)

    def _label(self, drafter: HeadKind, corpus: Corpus) -> Label:
        shape = Shape(corpus.hidden.shape[1], RANK, RECIPES[drafter].width, corpus.shortlist)
        return Label(drafter, self.role, self.heads.model.fingerprint.hex(), shape)

    def _fit(self, label: Label, corpus: Corpus, sibling: Tensors, seconds: float) -> Tensors:
        name = f"{label.drafter}-{hashlib.sha256(corpus.words.tobytes()).hexdigest()[:16]}"
        saved = self.kept.load(name)
        fit = Fit(label, corpus, RECIPES[label.drafter], saved or {**sibling, "steps": np.array(0)})
        done = earlier = float(saved.get("done", 0))
        if done < 1:
            fit.step(done)  # it compiles, and a short budget would be spent on that alone
        began = checkpoint = self.clock()
        while done < 1:
            self.progress(f"Training {label.drafter}", int(1000 * done), 1000)
            fit.step(done)
            now = self.clock()
            done = max(earlier + (now - began) / max(seconds, 1), fit.steps / fit.planned_steps)
            if now - checkpoint > CHECKPOINT_S or done >= 1:
                self.kept.save(name, {**fit.weights, "done": np.array(done)})
                checkpoint = now
        return fit.weights

    def _judge(
        self, label: Label, corpus: Corpus, learned: Tensors, held_out: Sequence[Sample]
    ) -> Result:
        tensors = {**corpus.fixed, **learned, "calibration": UNCORRECTED}
        head = self.heads.parse(file.encode(label, tensors))
        line = calibrate([attempt for sample in held_out for attempt in attempts(head, sample)])
        data = file.encode(label, tensors | {"calibration": line})
        post = Post(self.tenant, label.drafter, self.role)
        own, rival = score(self.heads.parse(data), held_out), self.heads.rival(post)
        rivals = score(rival, held_out) if rival else None
        if installed := own.beats(rivals):
            self.heads.install(self.tenant, data)
        return Result(post, len(corpus.at), int(learned["steps"]), own, rivals, installed)


def split(samples: Sequence[Sample]) -> tuple[list[Sample], list[Sample]]:
    """Hold back whole prompts, chosen by their hash, so that a later run holds back the same."""
    by_prompt: dict[bytes, list[Sample]] = {}
    for sample in samples:
        if sample.transcript.guessable:
            prompt = sample.transcript.tokens[: sample.transcript.start]
            by_prompt.setdefault(hashlib.sha256(prompt.tobytes()).digest(), []).append(sample)
    total = _choices(samples)
    if len(by_prompt) < 2 or total < MIN_CHOICES:
        raise GnusError(
            f"Too little to train on: {total} tokens in answers to {len(by_prompt)} prompts. "
            f"It takes {MIN_CHOICES} and two prompts at the very least; a good head takes 50,000."
        )
    groups = [by_prompt[digest] for digest in sorted(by_prompt)]
    held_out: list[Sample] = []
    while len(groups) > 1 and _choices(held_out) < min(HELD_OUT * total, MAX_HELD_OUT):
        held_out += groups.pop()
    return [sample for group in groups for sample in group], held_out


def _structured(samples: Sequence[Sample]) -> list[Sample]:
    """Those of the roles that may use a denoiser; or all, if none has such a role."""
    roles = {role for role, row in ROLE_ROWS.items() if "micro_diffusion" in row.drafters}
    return [sample for sample in samples if sample.transcript.topic.role in roles] or list(samples)


def _choices(samples: Sequence[Sample]) -> int:
    return sum(sample.transcript.guessable for sample in samples)
