"""One run of the model, in tokens: what the engine takes and what it gives back."""

from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass
from typing import Literal

import trio

from gnusnode.base.constants import DrafterName, Speculation, VerifierName
from gnusnode.base.wakeup import Wakeup
from gnusnode.inference.engine.guide import Guide
from gnusnode.inference.model.forward import Adapter, Floats
from gnusnode.inference.policy.outcome import Outcome, SpeculationStats
from gnusnode.inference.vtg.types import GraphScope, VerifiedAnswer

Verdicts = Mapping[VerifierName, bool]


@dataclass(frozen=True)
class SamplingParams:
    """How a token is chosen from the logits."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    seed: int = 0  # drawn by whoever takes the request, if the client gave none
    choice: int = 0  # which of the request's `n`
    repeat_penalty: float = 1.0  # as llama.cpp's; above 0
    repeat_last_n: int = 64  # tokens of prompt and answer that it looks back over; -1 for all

    @property
    def truncated(self) -> bool:
        """Whether it draws at random, and from the likeliest tokens only."""
        return self.temperature > 0 and bool(self.top_k or self.min_p or self.top_p < 1)


@dataclass(frozen=True)
class GenerationRequest:
    """A prompt in tokens, and how to continue it."""

    topic: GraphScope
    conversation: str
    prompt: tuple[int, ...]
    sampling: SamplingParams = SamplingParams()
    grammar: str | None = None  # in llguidance's format
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    # Makes a function that is shown each token in turn, and says when the answer has ended.
    stop_check: "Callable[[], Callable[[Token], bool]] | None" = None
    top_logprobs: int | None = None
    prediction: tuple[int, ...] = ()
    verifier: VerifierName | None = None  # the first that will judge the answer
    speculation: Speculation | None = None
    drafters: frozenset[DrafterName] | None = None  # None leaves the choice to the policy
    learn: bool = True
    stream: bool = False  # if false, the whole answer comes as one chunk
    resume: tuple[int, ...] = ()  # the answer's start, taken as given; the first chunk is just this
    keep_hidden: bool = False
    adapter: Adapter | None = None
    guide: Guide | None = None  # an output head; it serves this one generation
    score: bool = False  # whether the result has a `logprob`

    @property
    def picks_drafters(self) -> bool:
        return self.drafters is not None

    def allows(self, drafter: DrafterName) -> bool:
        return self.drafters is None or drafter in self.drafters


@dataclass(frozen=True)
class Token:
    """One token of an answer."""

    id: int
    piece: bytes  # empty for the end token
    drafter: DrafterName | None  # None if no draft foresaw it
    logprob: float | None = None
    top: tuple[tuple[bytes, float], ...] = ()


@dataclass(frozen=True)
class TextChunk:
    """Whole characters that no stop string can take back, and the tokens since the last chunk."""

    text: str
    tokens: tuple[Token, ...]


@dataclass(frozen=True)
class Timings:
    """Where a request's time went, by the clock."""

    queue_ms: float
    prompt_ms: float
    decode_ms: float


@dataclass(frozen=True)
class GenerationResult:
    """A finished generation."""

    text: str
    tokens: tuple[Token, ...]
    reason: Literal["stop", "length"]
    cached_tokens: int
    prediction: tuple[int, int]
    timings: Timings
    account: SpeculationStats
    shadow: SpeculationStats | None
    policy_hash: str
    hidden: Mapping[int, Floats]  # if kept: the state that chose `tokens[i]`, for each free `i`
    # The sum over the free tokens, of the model's own log-probabilities among those that the
    # grammar allows, or the guide's. No sampling parameter bears on it.
    # None unless asked for, or if resumed.
    logprob: float | None = None


@dataclass(frozen=True)
class FinishedAnswer:
    """What the node may learn from an answer, once the verifiers have judged it."""

    outcome: Outcome
    verified: VerifiedAnswer | None  # None if its start was written on another node
    learn: bool  # if false, nothing of its text may be kept


Update = TextChunk | GenerationResult | Exception


class UpdateQueue:
    """A queue from the model's thread to trio.

    The model's thread never waits for a reader. Unread updates pile up, at most one a token.
    """

    def __init__(self) -> None:
        self._updates: deque[Update] = deque()
        self._arrived = Wakeup()
        self._trio = trio.lowlevel.current_trio_token()

    def put(self, update: Update) -> None:
        self._updates.append(update)
        self._trio.run_sync_soon(self._arrived.set, idempotent=True)

    async def get(self) -> Update:
        await trio.lowlevel.checkpoint()
        while not self._updates:
            await self._arrived.wait()
        return self._updates.popleft()


class GenerationStream:
    """The chunks of one answer. After the last of them, it has a `completion`."""

    completion: GenerationResult

    def __init__(
        self, updates: UpdateQueue, finish: Callable[[GenerationResult, Verdicts], None]
    ) -> None:
        self._updates = updates
        self._finish = finish

    def __aiter__(self) -> AsyncIterator[TextChunk]:
        return self

    async def __anext__(self) -> TextChunk:
        match await self._updates.get():
            case TextChunk() as chunk:
                return chunk
            case GenerationResult() as completion:
                self.completion = completion
                raise StopAsyncIteration
            case error:
                raise error

    def conclude(self, verdicts: Verdicts) -> None:
        """Let the node learn from the finished answer. Without this call it leaves no trace."""
        self._finish(self.completion, verdicts)
