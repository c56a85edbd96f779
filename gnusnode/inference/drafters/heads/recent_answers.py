"""The node's recent answers, to train and score heads on. They are never written to disk."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gnusnode.base.constants import Role
from gnusnode.inference.model.forward import Floats
from gnusnode.inference.vtg.types import GraphScope, VerifiedAnswer

Ints = NDArray[np.int32]


@dataclass(frozen=True, eq=False)
class RecordedAnswer:
    """The tokens of a prompt and its answer, and which of them the model chose freely."""

    topic: GraphScope
    tokens: Ints  # the prompt, then the answer
    start: int  # where the answer begins
    free: Ints  # the positions where the model had a choice

    @classmethod
    def of(cls, verified: VerifiedAnswer) -> "RecordedAnswer":
        free = [
            at for at in range(verified.start, len(verified.tokens)) if at not in verified.forced
        ]
        tokens = np.array(verified.tokens, np.int32)
        return cls(verified.topic, tokens, verified.start, np.array(free, np.int32))

    @classmethod
    def from_json(cls, given: dict[str, Any]) -> "RecordedAnswer":
        tokens, free = (np.array(given[key], np.int32) for key in ("tokens", "free"))
        return cls(GraphScope(*given["topic"]), tokens, given["start"], free)

    def to_json(self) -> dict[str, Any]:
        topic = [self.topic.tenant, self.topic.family, self.topic.role]
        arrays = {"tokens": self.tokens.tolist(), "free": self.free.tolist()}
        return {"topic": topic, "start": self.start, **arrays}

    @property
    def guessable(self) -> int:
        """The choices that a head can guess: all but the first, which no hidden state precedes."""
        return max(len(self.free) - 1, 0)


@dataclass(frozen=True, eq=False)
class TrainingSample:
    """A recorded answer with its hidden states."""

    recorded: RecordedAnswer
    hidden: NDArray[np.float16]  # the state that made each free choice

    @classmethod
    def of(cls, recorded: RecordedAnswer, states: Floats) -> "TrainingSample":
        """`states` has a row for every token of the answer, forced or not."""
        return cls(recorded, states[recorded.free - recorded.start].astype(np.float16))


class RecentAnswers:
    """An in-memory store of the newest answers, bounded by their total tokens.

    Hidden states are 500 times the size of tokens, so they are recomputed when needed.
    """

    def __init__(self, max_tokens: int) -> None:
        self._room = max_tokens
        self._kept: OrderedDict[tuple[str, int], RecordedAnswer] = OrderedDict()

    def keep(self, verified: VerifiedAnswer) -> None:
        """Only the latest answer to a prompt is kept, so that retries do not crowd others out."""
        key = verified.topic.tenant, hash(verified.tokens[: verified.start])
        recorded = RecordedAnswer.of(verified)
        if not recorded.guessable or not verified.shareable:
            return
        self._drop(key)
        self._kept[key] = recorded
        self._room -= len(recorded.tokens)
        while self._room < 0:
            self._drop(next(iter(self._kept)))

    def recent(self, tenant: str, role: Role | None = None) -> list[RecordedAnswer]:
        """Newest first; of every role, unless one is named."""
        topics = ((each, each.topic) for each in reversed(self._kept.values()))
        return [each for each, at in topics if at.tenant == tenant and role in (None, at.role)]

    def forget(self, tenant: str) -> None:
        for key in [key for key in self._kept if key[0] == tenant]:
            self._drop(key)

    def _drop(self, key: tuple[str, int]) -> None:
        if dropped := self._kept.pop(key, None):
            self._room += len(dropped.tokens)
