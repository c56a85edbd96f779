"""Scoring a peer's head on this node's recent answers, to decide whether to keep it."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

import trio

from gnusnode.inference.drafters.heads.head import Head
from gnusnode.inference.drafters.heads.recent_answers import (
    RecentAnswers,
    RecordedAnswer,
    TrainingSample,
)
from gnusnode.inference.drafters.heads.scoring import HeadScore, score
from gnusnode.inference.drafters.heads.store import HeadKey, HeadStore
from gnusnode.inference.model.forward import Floats
from gnusnode.inference.vtg.types import GraphScope

MIN_POSITIONS = 256  # with fewer, luck would decide
MAX_POSITIONS = 1024
MAX_TOKENS = 8192  # that the model reads for one evaluation, unless `MIN_POSITIONS` needs more

# For a text and where its answer begins, the state that chose each token of the answer.
States = Callable[[GraphScope, Sequence[int], int], Awaitable[Floats]]


@dataclass(frozen=True)
class AdoptionResult:
    """The outcome of evaluating a peer's head, with its score and that of the head in use."""

    adopted: bool
    score: HeadScore
    incumbent: HeadScore | None


async def replay(recorded: RecordedAnswer, states: States) -> TrainingSample:
    found = await states(recorded.topic, recorded.tokens.tolist(), recorded.start)
    return TrainingSample.of(recorded, found)


class PeerHeadEvaluator:
    """The test that a peer's head must pass to be kept."""

    def __init__(self, heads: HeadStore, recent_answers: RecentAnswers, states: States) -> None:
        self._heads = heads
        self._recent_answers = recent_answers
        self._states = states

    def can_judge(self, head_key: HeadKey) -> bool:
        return sum(recorded.guessable for recorded in self._answers_for(head_key)) >= MIN_POSITIONS

    async def consider(self, head_key: HeadKey, head: Head, data: bytes) -> AdoptionResult:
        """Install the head if it beats the head in use or, with none in use, `MIN_GAIN`."""
        samples = await self._samples(head_key)
        incumbent = self._heads.rival(head_key)
        own = await trio.to_thread.run_sync(score, head, samples)
        rival = await trio.to_thread.run_sync(score, incumbent, samples) if incumbent else None
        # The tenant may have been forgotten meanwhile.
        adopted = own.beats(rival) and self.can_judge(head_key)
        if adopted:
            await trio.to_thread.run_sync(self._heads.install, head_key.tenant, data)
        return AdoptionResult(adopted, own, rival)

    async def review(self, head_key: HeadKey, head: Head) -> AdoptionResult:
        """Remove a head that was taken on trial, unless it beats `MIN_GAIN`."""
        own = await trio.to_thread.run_sync(score, head, await self._samples(head_key))
        if not (adopted := own.beats(None)):
            await trio.to_thread.run_sync(self._heads.remove, head_key, head)
        return AdoptionResult(adopted, own, None)

    async def _samples(self, head_key: HeadKey) -> list[TrainingSample]:
        return [await replay(recorded, self._states) for recorded in self._answers_for(head_key)]

    def _answers_for(self, head_key: HeadKey) -> list[RecordedAnswer]:
        chosen: list[RecordedAnswer] = []
        positions = tokens = 0
        for recorded in self._recent_answers.recent(head_key.tenant, head_key.role):
            fits = positions < MAX_POSITIONS and tokens + len(recorded.tokens) <= MAX_TOKENS
            if fits or positions < MIN_POSITIONS:
                chosen.append(recorded)
                positions += recorded.guessable
                tokens += len(recorded.tokens)
        return chosen
