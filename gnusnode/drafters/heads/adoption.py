"""A stranger's head goes on trial against this node's own recent answers."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

import trio

from gnusnode.drafters.heads.head import Head
from gnusnode.drafters.heads.recent_answers import RecentAnswers, RecordedAnswer, TrainingSample
from gnusnode.drafters.heads.scoring import HeadScore, score
from gnusnode.drafters.heads.store import HeadKey, HeadStore
from gnusnode.model.forward import Floats
from gnusnode.vtg.types import GraphScope

MIN_POSITIONS = 256  # with fewer, luck would decide
MAX_POSITIONS = 1024
MAX_TOKENS = 8192  # that the model reads for one trial, prompts included

# For a text and where its answer begins, the state that chose each token of the answer.
States = Callable[[GraphScope, Sequence[int], int], Awaitable[Floats]]


@dataclass(frozen=True)
class AdoptionResult:
    adopted: bool
    score: HeadScore
    rival: HeadScore | None


async def replay(transcript: RecordedAnswer, states: States) -> TrainingSample:
    found = await states(transcript.topic, transcript.tokens.tolist(), transcript.start)
    return TrainingSample.of(transcript, found)


class PeerHeadEvaluator:
    def __init__(self, heads: HeadStore, recent_answers: RecentAnswers, states: States) -> None:
        self._heads = heads
        self._recent_answers = recent_answers
        self._states = states

    def can_judge(self, post: HeadKey) -> bool:
        return sum(transcript.guessable for transcript in self._evidence(post)) >= MIN_POSITIONS

    async def consider(self, post: HeadKey, head: Head, data: bytes) -> AdoptionResult:
        """Install the head if it beats the one that does its work now, or beats having none."""
        samples = [await replay(transcript, self._states) for transcript in self._evidence(post)]
        rival = self._heads.rival(post)
        own = await trio.to_thread.run_sync(score, head, samples)
        rivals = await trio.to_thread.run_sync(score, rival, samples) if rival else None
        # The tenant may have been forgotten meanwhile.
        adopted = own.beats(rivals) and self.can_judge(post)
        if adopted:
            await trio.to_thread.run_sync(self._heads.install, post.tenant, data)
        return AdoptionResult(adopted, own, rivals)

    def _evidence(self, post: HeadKey) -> list[RecordedAnswer]:
        chosen: list[RecordedAnswer] = []
        positions = tokens = 0
        for transcript in self._recent_answers.recent(post.tenant, post.role):
            if positions < MAX_POSITIONS and tokens + len(transcript.tokens) <= MAX_TOKENS:
                chosen.append(transcript)
                positions += transcript.guessable
                tokens += len(transcript.tokens)
        return chosen
