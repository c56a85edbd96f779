"""Puts requests to a model, several at once. `client.py` has the asker for servers."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import trio

from gnusnode.base.constants import Json
from gnusnode.base.errors import BadRequest, VerificationFailed, first_error
from gnusnode.inference.api.openai.to_jobs import RequestDefaults
from gnusnode.inference.chat.job import Answer, Answerer
from gnusnode.inference.model.progress import Progress
from gnusnode.teaching.examples.example import Example, assistant_message, calls_of

T = TypeVar("T")

# How servers say that an answer is whole.
_WHOLE = ("stop", "tool_calls", "eos", "eos_token", "end_turn", "stop_sequence", "tool_use")


@dataclass(frozen=True)
class ChatReply:
    """An answer, or the reason why there is none."""

    message: Json = field(default_factory=lambda: assistant_message(""))
    finish_reason: str = "stop"
    confidence: float | None = None
    logprob: float | None = None  # only from an answerer
    specialist: str | None = None  # its name and version
    refusal: str | None = None  # the request cannot be answered as it stands
    outage: str | None = None  # the server failed, which says nothing of its answers
    # The rest is only from a server.
    ms: float = 0.0  # of the try that was answered
    decode_ms: float | None = None  # from the first token to the last
    tokens: int = 0
    usage: Json = field(default_factory=dict)
    gnus: Json = field(default_factory=dict)

    @property
    def cut_short(self) -> bool:
        """By max_tokens, the context or a filter."""
        return self.finish_reason.lower() not in _WHOLE

    @property
    def tool(self) -> str | None:
        """Of the first call."""
        return next((call.name for call in calls_of(self.message)), None)

    @property
    def text(self) -> str:
        """The calls' arguments, or else the content."""
        calls = calls_of(self.message)
        return "".join(call.arguments for call in calls) if calls else str(self.message["content"])


Ask = Callable[[Example], Awaitable[ChatReply]]


async def ask_all(
    ask: Callable[[Example], Awaitable[T]],
    examples: Sequence[Example],
    progress: Progress,
    stage: str,
    clients: int,
) -> list[T]:
    """What `ask` gives for each example, in their order. An error stops the others."""
    results: dict[int, T] = {}

    async def ask_one(index: int) -> None:
        results[index] = await ask(examples[index])
        progress(stage, len(results), len(examples))

    progress(stage, 0, len(examples))
    await in_parallel(ask_one, iter(range(len(examples))), clients)
    return [results[index] for index in range(len(examples))]


async def in_parallel(
    work: Callable[[T], Awaitable[None]], items: Iterator[T], clients: int
) -> None:
    """Each client takes the next item as soon as it is free."""

    async def client() -> None:
        for item in items:
            await work(item)

    try:
        async with trio.open_nursery() as nursery:
            for _ in range(clients):
                nursery.start_soon(client)
    except BaseExceptionGroup as group:
        if group.subgroup(KeyboardInterrupt):
            raise KeyboardInterrupt from None
        raise first_error(group) or group from None


async def in_thread(send: Callable[[Json], ChatReply], request: Json) -> ChatReply:
    """Ctrl-C does not wait for it, and it does not wait for one of trio's 40 threads."""
    own = trio.CapacityLimiter(1)
    return await trio.to_thread.run_sync(send, request, abandon_on_cancel=True, limiter=own)


@dataclass(frozen=True)
class LocalAsker:
    """An `Ask` that gives each request to an answerer, which is told not to learn from it."""

    answerer: Answerer
    defaults: RequestDefaults

    async def __call__(self, example: Example) -> ChatReply:
        job = example.job(self.defaults)
        job = replace(job, options=replace(job.options, learn=False))
        try:
            async with self.answerer.answer(job) as events:
                [answer] = [event async for event in events if isinstance(event, Answer)]
        except (BadRequest, VerificationFailed) as error:
            return ChatReply(refusal=str(error))
        used = answer.specialist
        return ChatReply(
            assistant_message(answer.content, answer.calls),
            answer.finish_reason,
            answer.confidence,
            answer.logprob,
            specialist=f"{used.name} v{used.version}" if used else None,
        )
