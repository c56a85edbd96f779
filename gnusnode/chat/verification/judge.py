"""Who answers `verifier_elm`'s question: the loaded model, a second one, or a peer."""

import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass

from gnusnode.chat.job import MAX_TOP_LOGPROBS, Answer, Delta, Job, JobOptions
from gnusnode.engine.request import SamplingParams
from gnusnode.errors import Busy, Unavailable
from gnusnode.model.messages import Message
from gnusnode.verifiers.verifier import VerifierInput
from gnusnode.verifiers.verifier_elm import Odds

Answering = Callable[[Job], AbstractAsyncContextManager[AsyncIterator[Delta | Answer]]]

_OPTIONS = JobOptions(
    speculation="off", learn=False, role="verifier", verify=(), route="swarm", specialist=False
)


@dataclass(frozen=True)
class Judge:
    """Asks a model a question, and returns the likeliest first tokens of its answer."""

    model: Answering  # on this node
    peers: Answering | None = None  # asked first, if the operator chose so

    async def __call__(self, case: VerifierInput, question: tuple[Message, ...]) -> Odds:
        job = Job(
            secrets.token_hex(12),
            SamplingParams(),
            question,
            max_tokens=1,
            top_logprobs=MAX_TOP_LOGPROBS,
            tenant=case.tenant,
            options=_OPTIONS,
        )
        if self.peers is not None and not case.stay_home:
            with suppress(Busy, Unavailable):
                return await _first_token(self.peers, job)
        return await _first_token(self.model, job)


async def _first_token(answering: Answering, job: Job) -> Odds:
    async with answering(job) as events:
        tokens = [token async for event in events for token in event.tokens]
    return tokens[0].top if tokens else ()
