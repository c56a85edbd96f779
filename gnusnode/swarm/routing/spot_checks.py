"""When this node is idle, it regenerates a sample of its peers' answers, and compares."""

import math
import random
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace

import trio

from gnusnode.base.errors import BadRequest, RequestError
from gnusnode.base.wakeup import Wakeup
from gnusnode.inference.chat.job import MAX_TOP_LOGPROBS, Answer, Answerer, Job
from gnusnode.inference.engine.request import Token
from gnusnode.swarm.peer_network import PeerNetwork

MAX_WAITING = 16
SHARE_IF_NEW, SHARE_IF_TRUSTED = 0.1, 0.02
QUIET_S = 1.0
PENALTY = 2.0  # three wrong answers put a newcomer in quarantine

# Other kernels round differently, and so may prefer a token that is this much less likely here.
# Every peer gets this tolerance, since a liar would only have to claim other kernels.
MARGIN = 1.5
MAX_DIVERGENCES = 12
SURE = math.log(0.95)
MAX_SURPRISES = 4


@dataclass(frozen=True)
class SpotCheckSample:
    job: Job
    answer: Answer


class Interrupted(Exception):
    """A client needs the model."""


class SpotChecks:
    """The queue of peers' answers to regenerate, and the task that checks them."""

    def __init__(self, local: Answerer, network: PeerNetwork, idle: Callable[[], bool]) -> None:
        self._local = local
        self._network = network
        self._idle = idle
        self._random = random.SystemRandom()  # a peer must not foresee which answers count
        self._waiting: deque[SpotCheckSample] = deque(maxlen=MAX_WAITING)
        self._offered = Wakeup()

    def offer(self, sample: SpotCheckSample, *, first: bool) -> None:
        """A peer's first answer is always checked, and after that fewer as its reputation grows."""
        answer, job = sample.answer, sample.job
        if job.resume or (job.options.on_failure == "repair" and answer.repairs):
            return  # partly another's work, or the answer to a prompt that only the peer has seen
        reputation = self._network.standing(answer.node)
        share = SHARE_IF_NEW + (SHARE_IF_TRUSTED - SHARE_IF_NEW) * reputation
        if first or self._random.random() < share:
            self._waiting.append(sample)
            self._offered.set()

    async def run(self) -> None:
        while True:
            await self._offered.wait()
            while self._waiting:
                await trio.sleep(QUIET_S)
                if self._idle():
                    await self._check(self._waiting.popleft())

    async def _check(self, sample: SpotCheckSample) -> None:
        try:
            honest = await is_honest(sample, self._local, self._idle)
        except Interrupted:
            self._waiting.append(sample)
        except RequestError:
            return
        else:
            if honest:
                self._network.reward(sample.answer.node)
            elif honest is not None:
                self._network.penalize(
                    sample.answer.node, "an answer that is not the model's", PENALTY
                )


async def is_honest(
    sample: SpotCheckSample, local: Answerer, idle: Callable[[], bool]
) -> bool | None:
    """Follows the peer's tokens, and goes on from its choice wherever that is within tolerance.

    None if the two drift apart too often to tell, or this node's context ends first.
    """
    theirs, temperature = sample.answer.tokens, sample.job.sampling.temperature
    start = surprises = 0
    for _ in range(MAX_DIVERGENCES):
        try:
            outcome = await _follow(sample, start, local, idle)
        except BadRequest:
            return False if start else None  # it chose a token that the grammar forbids
        if isinstance(outcome, Answer):
            out_of_context = outcome.finish_reason == "length" and len(outcome.tokens) < len(theirs)
            return None if out_of_context else _same_text(sample, outcome)
        position, ours = outcome
        if position >= len(theirs) or (temperature == 0 and _gap(ours, theirs[position]) > MARGIN):
            return False
        # Other kernels may sample differently, but seldom miss a token this likely.
        surprises += temperature <= 1 and (ours.logprob or 0) > SURE
        if surprises > MAX_SURPRISES:
            return False
        start = position + 1
    never_agreed = start == MAX_DIVERGENCES
    return False if never_agreed and temperature <= 1 else None


async def _follow(
    sample: SpotCheckSample, start: int, local: Answerer, idle: Callable[[], bool]
) -> Answer | tuple[int, Token]:
    """Our own answer if it has the peer's tokens from `start` on, else the first that differs."""
    theirs = [token.id for token in sample.answer.tokens]
    job = replace(
        sample.job,
        stream=True,
        resume=tuple(theirs[:start]),
        top_logprobs=MAX_TOP_LOGPROBS,
        prediction=sample.answer.content,
        options=replace(sample.job.options, learn=False, verify=(), speculation=None),
    )
    position = start
    async with local.answer(job) as events:
        async for event in events:
            if isinstance(event, Answer):
                return event
            if not idle():
                raise Interrupted
            for token in event.tokens:
                if theirs[position : position + 1] != [token.id]:
                    return position, token
                position += 1
    raise Interrupted


def _gap(ours: Token, theirs: Token) -> float:
    rivals = [logprob for piece, logprob in ours.top[1:] if piece == theirs.piece]
    return (ours.logprob or 0) - max(rivals, default=-math.inf)


def _same_text(sample: SpotCheckSample, ours: Answer) -> bool:
    theirs = sample.answer
    withheld = bool(ours.calls) and not all(verdict.ok for verdict in theirs.verdicts.values())
    if withheld:  # the calls that failed were left out
        return len(ours.tokens) == len(theirs.tokens) and set(theirs.calls) <= set(ours.calls)
    return (ours.content, ours.calls) == (theirs.content, theirs.calls)
