"""An output head, and its bytes."""

from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np

from gnusnode.base.errors import ModelError
from gnusnode.inference.model.messages import ToolCall
from gnusnode.inference.output_head.arithmetic import Array, QuantisedMatrix
from gnusnode.inference.output_head.conversation import Conversation, ngram_vector
from gnusnode.inference.output_head.fields import FieldModel
from gnusnode.inference.output_head.tokens import TokenModel
from gnusnode.inference.output_head.vocabulary import TaughtVocabulary

_NGRAM_BUCKETS = 384  # as wide as a sentence vector
# Examples that are all alike must not make a stranger of every rewording.
_HIGHEST_LOW, _LEAST_SPREAD = 0.7, 0.15
_ADAPTER_FLOOR = 0.005


@dataclass(frozen=True)
class HeadVariant:
    """What the labels are read from. It is chosen for each job, and kept for a refit."""

    blocks: tuple[str, ...]
    cues: bool = False

    @property
    def needs_encoder(self) -> bool:
        return "sentence" in self.blocks


@dataclass(frozen=True, eq=False)
class ExampleVectors:
    """A column for each example, to tell how far a request is from all that was taught."""

    matrix: QuantisedMatrix
    # The 5th and the 50th percentile of an example's cosine to its nearest other.
    low: float
    usual: float

    def familiarity(self, vector: Array) -> float:
        """1 for a request like the examples, 0.75 at `low`, and next to nothing far below."""
        nearest = float(self.matrix.times(vector).max())
        spread = max(self.usual - self.low, _LEAST_SPREAD)
        above_low = (nearest - min(self.low, _HIGHEST_LOW)) / spread
        return min(max(0.75 + above_low, 0.02), 1.0)


@dataclass(frozen=True, eq=False)
class OutputHead:
    """All that a specialist learnt from the forward pass over its examples."""

    variant: HeadVariant
    fields: FieldModel
    tokens: TokenModel | None  # None leaves the logits as they are
    token_weight: float  # the token model's share of a token's score; the proposals have the rest
    vectors: ExampleVectors
    corrected: dict[str, tuple[str, tuple[ToolCall, ...]]]  # answers, by `Conversation.key`
    vocabulary: TaughtVocabulary | None = None
    token_floor: float = 0.0  # added to the token model's probability of each proposed token

    @property
    def needs_encoder(self) -> bool:
        return self.variant.needs_encoder

    @property
    def ignores_model(self) -> bool:
        """Its answers then come from the request's text alone, so the prompt can be short."""
        return self.tokens is not None and not self.token_weight

    def to_bytes(self) -> bytes:
        return pack(self)

    def on_adapter(self) -> "OutputHead":
        """An adapter knows its examples by heart, and is sure even when wrong. It gets no veto."""
        return replace(self, token_floor=_ADAPTER_FLOOR)

    def advisory(self) -> "OutputHead":
        """For an adapter that answers better alone. It drafts, rates and keeps corrections."""
        return replace(self, tokens=None)


def example_vector(conversation: Conversation, variant: HeadVariant) -> Array:
    if variant.needs_encoder and conversation.sentence is not None:
        return conversation.sentence
    return ngram_vector(conversation.text, _NGRAM_BUCKETS)


def pack(value: object) -> bytes:
    """MessagePack, in which an array is its type, its shape and its bytes."""
    return msgspec.msgpack.encode(value, enc_hook=lambda a: (a.dtype.str, a.shape, a.tobytes()))


def unpack_head(data: bytes) -> OutputHead:
    try:
        return msgspec.msgpack.decode(data, type=OutputHead, dec_hook=unpack_array)
    except msgspec.DecodeError as error:
        raise ModelError(f"The output head cannot be read: {error}.") from None


def unpack_array(_: type, packed: Any) -> Array:
    kind, shape, data = packed
    return np.frombuffer(data, kind).reshape(shape)
