"""The `verifier_elm` verifier: a model is asked whether an answer fits its prompt.

It writes one token. The verdict comes from the odds of yes against no, which say more than the
word that happens to win.
"""

import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from gnusnode.base.errors import RequestError
from gnusnode.inference.model.messages import Message
from gnusnode.inference.verifiers.verifier import CheckResult, VerifierInput

Odds = Sequence[tuple[bytes, float]]  # the likeliest first tokens, with their log-probabilities

INSTRUCTION = "You are a careful fact checker."
QUESTION = "Is the proposed answer correct? Answer Yes or No."


@dataclass(frozen=True)
class VerifierElm:
    """Uses a model as the judge of an answer."""

    ask: Callable[[VerifierInput, tuple[Message, ...]], Awaitable[Odds]]
    threshold: float

    async def __call__(self, answer: VerifierInput) -> CheckResult:
        try:
            chance = chance_of_yes(await self.ask(answer, question(answer)))
        except RequestError as error:
            return CheckResult.unchecked(f"the judge could not answer: {str(error).rstrip('.')}")
        if chance is None:
            return CheckResult.unchecked("the judge said neither yes nor no")
        if chance >= self.threshold:
            return CheckResult(True, f"The answer fits the prompt, with a chance of {chance:.2f}.")
        detail = f"The answer does not fit the prompt: the judge gives it {chance:.2f}."
        return CheckResult(False, detail, "unsupported")


def question(answer: VerifierInput) -> tuple[Message, ...]:
    request = "\n\n".join(message.content for message in answer.messages if message.content)
    answer_text = "\n".join(
        [answer.content, *(f"{call.name} {call.arguments}" for call in answer.calls)]
    )
    text = f"{request}\n\nProposed answer: {answer_text.strip()}\n\n{QUESTION}"
    return Message("system", INSTRUCTION), Message("user", text)


def chance_of_yes(odds: Odds) -> float | None:
    """The odds may be a peer's, and so any finite numbers."""
    yes, no = (
        sum(math.exp(min(logprob, 0)) for piece, logprob in odds if piece.strip().lower() == word)
        for word in (b"yes", b"no")
    )
    return yes / (yes + no) if yes + no > 0 else None
