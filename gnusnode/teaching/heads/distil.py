"""From samples to heads: fit each, score it on held-out answers, and keep it if it wins."""

import hashlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from gnusnode.base.constants import Role
from gnusnode.base.errors import GnusError
from gnusnode.inference.drafters.heads import file_format
from gnusnode.inference.drafters.heads.architecture import HeadShape
from gnusnode.inference.drafters.heads.file_format import HeadKind, HeadMetadata, Tensors
from gnusnode.inference.drafters.heads.head import LEAST_PROBABILITY
from gnusnode.inference.drafters.heads.recent_answers import TrainingSample
from gnusnode.inference.drafters.heads.scoring import (
    GuessResult,
    HeadScore,
    first_guesses,
    score,
    score_of,
)
from gnusnode.inference.drafters.heads.store import HeadKey, HeadStore
from gnusnode.inference.model.progress import Progress
from gnusnode.inference.policy.calibration import log_odds
from gnusnode.teaching.heads.corpus import Corpus, lay_out
from gnusnode.teaching.heads.fit import (
    HYPERPARAMETERS,
    MIN_STEPS,
    RANK,
    SHORTLIST,
    Optimizer,
    hyperparameters_for,
)
from gnusnode.teaching.specialists.confidence import UNCORRECTED, fit_platt
from gnusnode.teaching.workspace import WEIGHTS, Checkpoints

MIN_CHOICES = 200
HELD_OUT = 0.05  # of the choices
MAX_HELD_OUT = 3000
SCORING = 0.04  # of the time, kept for scoring the last head


class TooLittle(GnusError):
    """The error for too few answers to train on."""


@dataclass(frozen=True)
class TrainingResult:
    """The outcome of training one head."""

    head_key: HeadKey
    data: bytes = field(repr=False)  # its file
    trained_on: int  # choices
    steps: int
    cut_short: bool  # the time ran out before a quarter of the planned steps
    score: HeadScore
    incumbent: HeadScore | None
    installed: bool


@dataclass(frozen=True)
class Distiller:
    """The trainer of one tenant's heads, within a time budget."""

    heads: HeadStore
    tenant: str
    role: Role | None
    checkpoints: Checkpoints
    progress: Progress
    clock: Callable[[], float] = time.monotonic

    def run(
        self, samples: Sequence[TrainingSample], drafters: Sequence[HeadKind], seconds: float
    ) -> Iterator[TrainingResult]:
        """Time that one head leaves unused goes to those after it. Where time is short, the
        first takes it all, and the others get no result.
        """
        deadline = self.clock() + (1 - SCORING) * seconds
        training, held_out = split(samples)
        corpus: Corpus | None = None
        # The MTP head goes on from the shipped one, and the tree from the MTP head.
        learned = self.heads.shipped_tensors()
        waiting = [drafter for drafter in HYPERPARAMETERS if drafter in drafters]
        setup_s = 0.0  # the longest that a head took to get ready
        while waiting and (began := self.clock()) + setup_s < deadline:
            shares = [HYPERPARAMETERS[each].share for each in waiting]
            share = shares[0] / sum(shares)
            drafter = waiting.pop(0)
            self.progress(f"Preparing {drafter}", 0, 1)
            if drafter == "micro_diffusion":
                training, held_out = _structured(training), _structured(held_out)
                corpus, learned = None, {}
            corpus = corpus or lay_out(training, self.heads.embeddings, RANK, SHORTLIST, learned)
            label = self._label(drafter, corpus, learned)
            fit = self._start(label, corpus, learned)
            setup_s = max(setup_s, self.clock() - began)
            steps = self._steps(fit, share, deadline)
            self.checkpoints.train(_checkpoint(label, corpus), steps, fit.state)
            learned, planned = fit.weights, fit.planned_steps
            del fit, steps  # with its moments and its hold on the corpus
            yield self._score_and_install(label, corpus, learned, planned, held_out)

    def _label(self, drafter: HeadKind, corpus: Corpus, sibling: Tensors) -> HeadMetadata:
        width = len(sibling["state"]) if sibling else HYPERPARAMETERS[drafter].width
        hidden, rank = corpus.fixed["word.basis"].shape
        shape = HeadShape(hidden, rank, width, corpus.shortlist)
        return HeadMetadata(drafter, self.role, self.heads.model.fingerprint.hex(), shape)

    def _start(self, label: HeadMetadata, corpus: Corpus, sibling: Tensors) -> Optimizer:
        saved = self.checkpoints.load(_checkpoint(label, corpus))
        plan = hyperparameters_for(label.drafter, from_scratch=not sibling)
        return Optimizer(label, corpus, plan, saved or {**sibling, "steps": np.array(0)})

    def _steps(self, fit: Optimizer, share: float, deadline: float) -> Iterator[float]:
        """Until it has had its share of the time left, or all its planned steps."""
        began = self.clock()
        earlier, left = fit.done, max(deadline - began, 0.001)
        stage = f"Training {fit.label.drafter}"
        while fit.done < 1:
            self.progress(stage, int(1000 * fit.done), 1000)
            fit.step()
            seconds = self.clock() - began
            spent = seconds / left
            of_share = min(earlier + spent / share, fit.steps / MIN_STEPS)
            fit.done = max(of_share, earlier + (1 - earlier) * spent, fit.steps / fit.planned_steps)
            yield seconds
        self.progress(stage, 1000, 1000)

    def _score_and_install(
        self,
        label: HeadMetadata,
        corpus: Corpus,
        learned: Tensors,
        planned_steps: float,
        held_out: Sequence[TrainingSample],
    ) -> TrainingResult:
        tensors = {**corpus.fixed, **learned, "calibration": UNCORRECTED}
        head = self.heads.parse(file_format.encode(label, tensors))
        results = [result for sample in held_out for result in first_guesses(head, sample)]
        data = file_format.encode(label, tensors | {"calibration": calibrate(results)})
        head, head_key = self.heads.parse(data), HeadKey(self.tenant, label.drafter, self.role)
        own, incumbent = score_of(head, results), self.heads.rival(head_key)
        # A resumed run meets the very head that it installed before.
        rival = score(incumbent, held_out) if incumbent and incumbent is not head else None
        if installed := own.beats(rival):
            self.heads.install(self.tenant, data)
        steps = int(learned["steps"])
        cut_short = steps < max(planned_steps / 4, MIN_STEPS)
        return TrainingResult(
            head_key, data, len(corpus.at), steps, cut_short, own, rival, installed
        )


def split(samples: Sequence[TrainingSample]) -> tuple[list[TrainingSample], list[TrainingSample]]:
    """Hold back whole prompts, chosen by their hash, so that a later run holds back the same."""
    by_prompt: dict[bytes, list[TrainingSample]] = {}
    for sample in samples:
        if sample.recorded.guessable:
            prompt = sample.recorded.tokens[: sample.recorded.start]
            by_prompt.setdefault(hashlib.sha256(prompt.tobytes()).digest(), []).append(sample)
    total = _choices(samples)
    if len(by_prompt) < 2 or total < MIN_CHOICES:
        raise TooLittle(
            f"Too little to train on: {total} tokens in answers to {len(by_prompt)} prompts. "
            f"It takes {MIN_CHOICES} and two prompts at the very least; a good head takes 50,000."
        )
    groups = [by_prompt[digest] for digest in sorted(by_prompt)]
    held_out: list[TrainingSample] = []
    while len(groups) > 1 and _choices(held_out) < min(HELD_OUT * total, MAX_HELD_OUT):
        held_out += groups.pop()
    return [sample for group in groups for sample in group], held_out


def calibrate(results: Sequence[GuessResult]) -> np.ndarray:
    """A head is overconfident on text that it has not seen."""
    claimed = [log_odds(result.probability, LEAST_PROBABILITY) for result in results]
    return fit_platt(claimed, [result.first for result in results], penalty=(2.0, 2.0))


def _structured(samples: Sequence[TrainingSample]) -> list[TrainingSample]:
    """Those that a denoiser is for (§24.8); or all, if there are none."""
    roles = "formatter", "tool_support", "code"
    return [sample for sample in samples if sample.recorded.topic.role in roles] or list(samples)


def _checkpoint(label: HeadMetadata, corpus: Corpus) -> str:
    return f"{WEIGHTS}-{label.drafter}-{hashlib.sha256(corpus.words.tobytes()).hexdigest()[:16]}"


def _choices(samples: Sequence[TrainingSample]) -> int:
    return sum(sample.recorded.guessable for sample in samples)
