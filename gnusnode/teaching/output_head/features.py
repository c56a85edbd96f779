"""What the fit needs to know of an example, from one pass of the model over it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import msgspec
import numpy as np

from gnusnode.base.errors import ModelError
from gnusnode.inference.chat.job import Job
from gnusnode.inference.engine.engine import Engine
from gnusnode.inference.engine.kv_cache import CacheKey
from gnusnode.inference.engine.step import RunningBatch
from gnusnode.inference.model.forward import Adapter, Floats
from gnusnode.inference.model.messages import Omitted, ToolCall
from gnusnode.inference.model.sentence_encoder import load_encoder
from gnusnode.inference.output_head.arithmetic import Array
from gnusnode.inference.output_head.conversation import Conversation
from gnusnode.inference.output_head.fields import ABSENT, TOOL, forms_of, values_of
from gnusnode.inference.output_head.head import pack, unpack_array
from gnusnode.inference.output_head.tokens import TokenCandidates, copied_tokens
from gnusnode.teaching.dataset import SequenceEncoder

# A head on the bare model has learnt nothing by heart, so its card omits nothing from the prompt.
WHOLE_PROMPT = Omitted(None, ())


@dataclass(frozen=True, eq=False)
class TokenChoice:
    """A token of the answer that the grammar left to the model."""

    token: int
    previous: int | None  # in the answer
    candidates: TokenCandidates
    state: Array


@dataclass(frozen=True, eq=False)
class ExampleFeatures:
    """They hold for one model, adapter and release, and depend on no other example."""

    conversation: Conversation
    content: str
    calls: tuple[ToolCall, ...]
    values: dict[str, str]  # of the answer's fields
    listed: tuple[str, ...]  # the fields whose values the request lists
    blocks: dict[str, Array]  # the states of the whole request
    word_states: Array | None  # None, with no choices, once they were dropped to save memory
    choices: tuple[TokenChoice, ...]

    def to_bytes(self) -> bytes:
        return pack(self)

    @classmethod
    def from_bytes(cls, data: bytes) -> "ExampleFeatures":
        """Raises `msgspec.DecodeError`."""
        return msgspec.msgpack.decode(data, type=cls, dec_hook=unpack_array)


def encoder_available() -> bool:
    """It blocks while the encoder is pulled. A head can be taught without one."""
    try:
        load_encoder()
    except (ModelError, OSError):
        return False
    return True


class FeatureReader:
    """Reads examples on an engine that serves nothing else. Like ones are quicker in a row."""

    def __init__(
        self,
        engine: Engine,
        *,
        encode: bool,
        adapter: Adapter | None = None,
        omitted: Omitted = WHOLE_PROMPT,
    ) -> None:
        """`encode` asks for sentence vectors. `omitted` must be that of the specialist's card."""
        self._engine, self._encode, self._adapter = engine, encode, adapter
        self._sequences = SequenceEncoder(engine.model, omitted)

    async def read(self, job: Job, content: str, calls: Sequence[ToolCall]) -> ExampleFeatures:
        """Raises `BadRequest` if the node could not give this answer to this job."""
        return await self._engine.with_batch(partial(self._read, job, content, tuple(calls)))

    def _read(
        self, job: Job, content: str, calls: tuple[ToolCall, ...], batch: RunningBatch
    ) -> ExampleFeatures:
        tokenizer, prepared = self._engine.model.tokenizer, self._sequences.prepare(job)
        sequence = self._sequences.answer(prepared, content, calls)
        prompt, tokens = sequence.prompt, [*sequence.prompt, *sequence.answer]
        conversation = Conversation.of(job, prompt, tokenizer, encode=self._encode)
        first = int(conversation.positions[0])
        copied = copied_tokens(prompt[first:], tokenizer)
        allowed = {each.position: each.allowed(tokenizer.size) for each in sequence.choices}
        masks = {at: np.packbits(each, bitorder="little").tobytes() for at, each in allowed.items()}
        candidates: dict[int, TokenCandidates] = {}

        def look(position: int, logits: Floats) -> None:
            candidates[position] = TokenCandidates.of(logits, allowed[position], copied)

        last = max(masks, default=len(prompt) - 1)
        key = CacheKey(job.tenant, self._adapter)
        states = batch.replay(key, tokens[: last + 1], first, masks, look)
        words, blocks = conversation.states({at: states[at] for at in range(first, len(prompt))})
        choices = tuple(
            TokenChoice(tokens[at + 1], tokens[at] if at >= len(prompt) else None, each, states[at])
            for at, each in candidates.items()
        )
        given = values_of(content, calls, prepared.constraints)
        form = forms_of(prepared.constraints).get(given[TOOL], {})
        values = dict.fromkeys(form, ABSENT) | dict(given)
        listed = (TOOL, *(name for name, shape in form.items() if shape.choices is not None))
        return ExampleFeatures(
            conversation, content, calls, values, listed, dict(blocks), words, choices
        )


def without_states(example: ExampleFeatures) -> ExampleFeatures:
    return replace(example, word_states=None, choices=())
