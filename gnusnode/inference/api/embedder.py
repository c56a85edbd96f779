"""Keeps the model that `api.embedding_model` names loaded, and gives requests turns at it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import structlog
import trio

from gnusnode.base.errors import BadRequest, Busy, GnusError, ModelError, Unavailable
from gnusnode.base.wakeup import Wakeup
from gnusnode.inference.api.model_details import ModelDetails
from gnusnode.inference.chat.prompt.length import MAX_TOKEN_CHARACTERS
from gnusnode.inference.model.embedding import EmbeddingModel
from gnusnode.inference.model.forward import Floats

log = structlog.get_logger()

MAX_REQUESTS = 64  # of one tenant, at once
RETRY_S = 60.0  # after a model could not be loaded


@dataclass(frozen=True)
class EmbeddedTexts:
    """The vectors of one request's texts."""

    model: str
    vectors: list[Floats]
    tokens: int


class Embedder:
    """The embedding model, if there is one. Chat goes on while it loads, and if it cannot."""

    def __init__(self) -> None:
        self.details: ModelDetails | None = None
        self._loaded: EmbeddingModel | None = None
        self._name: str | None = None
        self._threads: int | None = None
        self._trouble = ""
        self._changed, self._settled = Wakeup(), trio.Event()
        self._turn = trio.CapacityLimiter(1)  # fair, and taken for one text at a time
        self._requests = Counter[str]()

    def use(self, name: str | None, threads: int | None) -> None:
        if (name, threads) != (self._name, self._threads):
            self._name, self._threads = name, threads
            self._changed.set()
            if self._settled.is_set():
                self._settled = trio.Event()

    async def run(self) -> None:
        while True:
            await self._changed.wait(RETRY_S if self._trouble else float("inf"))
            await self._load()
            if not self._changed.is_set():
                self._settled.set()

    async def _load(self) -> None:
        old, self._loaded, self.details = self._loaded, None, None
        if old:
            await trio.to_thread.run_sync(old.close, limiter=self._turn)
        try:
            if self._name:
                self._loaded = await trio.to_thread.run_sync(
                    EmbeddingModel.load, self._name, self._threads, abandon_on_cancel=True
                )
                self.details = ModelDetails.of_embedding(self._loaded)
            self._trouble = ""
        except (GnusError, OSError) as error:
            if str(error) != self._trouble:
                log.error("cannot load api.embedding_model", cause=str(error))
            self._trouble = str(error)

    async def model(self) -> EmbeddingModel:
        if self._name:
            await self._settled.wait()
        if not self._name:
            raise BadRequest(
                'Embeddings are off. Turn them on with api.embedding_model = "all-minilm".',
                code="embeddings_off",
            )
        if self._loaded is None:
            raise Unavailable("The node cannot load api.embedding_model. Its log says why.")
        return self._loaded

    async def embed(
        self, tenant: str, texts: Sequence[str], dimensions: int | None, *, truncate: bool
    ) -> EmbeddedTexts:
        model = await self.model()
        if (dimensions or 0) > model.dimensions:
            message = f"{model.name} has only {model.dimensions} dimensions."
            raise BadRequest(message, param="dimensions")
        clipped = _clipped(texts, model, truncate=truncate)
        if self._requests[tenant] >= MAX_REQUESTS:
            raise Busy(f"{MAX_REQUESTS} requests for embeddings are already under way.")
        self._requests[tenant] += 1
        try:
            made = [
                await trio.to_thread.run_sync(model.embed, text, truncate, limiter=self._turn)
                for text in clipped
            ]
        except ModelError:
            if model is self._loaded:
                raise
            raise Unavailable("api.embedding_model was changed during the request.") from None
        finally:
            self._requests[tenant] -= 1
        vectors = [_shortened(each.vector, dimensions) for each in made]
        return EmbeddedTexts(model.name, vectors, sum(each.tokens for each in made))


def _clipped(texts: Sequence[str], model: EmbeddingModel, *, truncate: bool) -> list[str]:
    """A hopelessly long text is cut or refused before seconds go into tokenizing it."""
    limit = MAX_TOKEN_CHARACTERS * model.context
    if not truncate and (longest := max(map(len, texts), default=0)) > limit:
        raise BadRequest(
            f"A text has {longest} characters, and {model.name} takes {model.context} tokens. "
            "Split it, and embed the parts.",
            param="input",
            code="context_length_exceeded",
        )
    return [text[:limit] for text in texts]


def _shortened(vector: Floats, dimensions: int | None) -> Floats:
    if dimensions is None or dimensions == len(vector):
        return vector
    start = vector[:dimensions]
    return start / np.float32(max(float(np.linalg.norm(start)), 1e-12))
